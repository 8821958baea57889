//! Amounts of GPU memory, parsed from Kubernetes quantities in integers.

use std::{borrow::Cow, fmt, iter::Sum, str::FromStr};

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};

const MEBIBYTE: u64 = 1 << 20;
/// The largest size that a user may ask for. After rounding, its bytes still fit a Kubernetes quantity.
const LARGEST: Mebibytes = Mebibytes(i64::MAX.unsigned_abs() / MEBIBYTE);
const LONGEST_TEXT: usize = 64;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Mebibytes(pub u64);

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum QuantityError {
    #[error("the value is empty; write a size such as 8Gi")]
    Empty,
    #[error("a size cannot be negative; write one such as 8Gi")]
    Negative,
    #[error("the size is too large; write the GPU memory that the container needs, such as 8Gi")]
    TooLarge,
    #[error("the size is under 1Mi; write one such as 8Gi")]
    TooSmall,
    #[error("a bare number is bytes, and this is under 1Mi; write {0}Mi")]
    BareNumber(String),
    #[error(
        "this is not a size; write one such as 8Gi, or use the gpu-fraction annotation for a part of a GPU"
    )]
    Portion,
    #[error("m means thousandths of a byte; write {0}Mi")]
    Thousandths(String),
    #[error("a size has no space in it; write {0}")]
    Space(String),
    #[error("a size has no comma in it; write {0}")]
    Comma(String),
    #[error("{unit:?} is not a Kubernetes unit; write {instead}")]
    Unit { unit: String, instead: String },
    #[error("this is not a size; write a number and a unit, such as 8Gi or 512Mi")]
    Malformed,
}

impl Mebibytes {
    pub fn from_bytes_rounding_down(bytes: u64) -> Self {
        Self(bytes / MEBIBYTE)
    }

    pub fn from_bytes_rounding_up(bytes: u64) -> Self {
        Self(bytes.div_ceil(MEBIBYTE))
    }

    pub fn bytes(self) -> u64 {
        self.0.saturating_mul(MEBIBYTE)
    }

    #[must_use]
    pub fn saturating_sub(self, other: Self) -> Self {
        Self(self.0.saturating_sub(other.0))
    }
}

/// Takes a quantity of at least 1 MiB and rounds it up to whole mebibytes.
impl FromStr for Mebibytes {
    type Err = QuantityError;

    fn from_str(text: &str) -> Result<Self, QuantityError> {
        let (number, unit) = split_unit(text.trim())?;
        let (whole, decimals) = number.split_once('.').unwrap_or((number, ""));
        let digits: u128 = format!("{whole}{decimals}").parse().map_err(|_| match number.len() {
            39.. => QuantityError::TooLarge,
            _ => QuantityError::Malformed,
        })?;
        let (power_of_two, power_of_ten) = scale(unit).ok_or_else(|| unknown_unit(number, unit))?;
        let power_of_ten = power_of_ten.saturating_sub(decimals.len().try_into().unwrap_or(i32::MAX));

        let ten_to = |power: i32| 10_u128.checked_pow(power.max(0).unsigned_abs());
        let numerator = ten_to(power_of_ten)
            .and_then(|factor| digits.checked_mul(factor)?.checked_mul(1 << power_of_two))
            .ok_or(QuantityError::TooLarge)?;
        let denominator = ten_to(power_of_ten.saturating_neg()).unwrap_or(u128::MAX);
        if numerator / denominator < MEBIBYTE.into() {
            return Err(match unit {
                _ if digits == 0 => QuantityError::TooSmall,
                "" if numerator <= denominator => QuantityError::Portion,
                "" => QuantityError::BareNumber(number.into()),
                "m" => QuantityError::Thousandths(number.into()),
                _ => QuantityError::TooSmall,
            });
        }
        let bytes = u64::try_from(numerator.div_ceil(denominator)).map_err(|_| QuantityError::TooLarge)?;
        Some(Self::from_bytes_rounding_up(bytes))
            .filter(|&size| size <= LARGEST)
            .ok_or(QuantityError::TooLarge)
    }
}

fn split_unit(text: &str) -> Result<(&str, &str), QuantityError> {
    if text.is_empty() {
        return Err(QuantityError::Empty);
    }
    if text.len() > LONGEST_TEXT {
        return Err(QuantityError::Malformed);
    }
    if text.starts_with('-') {
        return Err(QuantityError::Negative);
    }
    if text.contains(char::is_whitespace) {
        return Err(suggest(text.split_whitespace().collect(), QuantityError::Space));
    }
    if let Some((_, after)) = text.split_once(',') {
        let groups_thousands = after.bytes().take_while(u8::is_ascii_digit).count() == 3;
        return Err(suggest(
            text.replace(',', if groups_thousands { "" } else { "." }),
            QuantityError::Comma,
        ));
    }
    let text = text.strip_prefix('+').unwrap_or(text);
    Ok(text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len())))
}

/// Suggests the repaired text if it is valid. Otherwise it returns that text's own error, which is better advice.
fn suggest(repaired: String, fault: fn(String) -> QuantityError) -> QuantityError {
    repaired.parse::<Mebibytes>().err().unwrap_or_else(|| fault(repaired))
}

/// A unit as a power of two and a power of ten.
fn scale(unit: &str) -> Option<(u32, i32)> {
    let binary = ["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"].into_iter().zip((10..).step_by(10).map(|two| (two, 0)));
    let decimal = ["n", "u", "m", "", "k", "M", "G", "T", "P", "E"];
    let mut units = binary.chain(decimal.into_iter().zip((-9..).step_by(3).map(|ten| (0, ten))));
    let named = units.find_map(|(name, scale)| (name == unit).then_some(scale));
    named.or_else(|| Some((0, unit.strip_prefix(['e', 'E'])?.parse().ok()?)))
}

fn unknown_unit(number: &str, unit: &str) -> QuantityError {
    let capitals = unit.to_ascii_uppercase();
    let instead = match capitals.split_at_checked(1) {
        Some((prefix @ ("K" | "M" | "G" | "T"), "I" | "IB")) => format!("{number}{prefix}i"),
        Some((prefix @ ("M" | "G" | "T"), "" | "B")) => format!("{number}{prefix} or {number}{prefix}i"),
        _ if unit == "%" => return QuantityError::Portion,
        _ => "a size in Mi or Gi, such as 8Gi".into(),
    };
    QuantityError::Unit { unit: unit.into(), instead }
}

impl fmt::Display for Mebibytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            0 => f.write_str("0"),
            size if size.is_multiple_of(1024) => write!(f, "{}Gi", size / 1024),
            size => write!(f, "{size}Mi"),
        }
    }
}

impl Sum for Mebibytes {
    fn sum<I: Iterator<Item = Self>>(sizes: I) -> Self {
        Self(sizes.fold(0, |total, size| total.saturating_add(size.0)))
    }
}

impl From<Mebibytes> for String {
    fn from(size: Mebibytes) -> Self {
        size.to_string()
    }
}

/// Reads a stored figure. Unlike a requested one it may be zero, or a sum of any size, so every text that the
/// schema allows is accepted.
impl TryFrom<String> for Mebibytes {
    type Error = QuantityError;

    fn try_from(text: String) -> Result<Self, QuantityError> {
        let stored = |unit: &str, scale: u64| {
            let digits = text.strip_suffix(unit)?;
            let is_number = !digits.is_empty() && digits.bytes().all(|byte| byte.is_ascii_digit());
            is_number.then(|| Self(digits.parse().unwrap_or(u64::MAX).saturating_mul(scale)))
        };
        let zero = (text == "0").then_some(Self(0));
        zero.or_else(|| stored("Mi", 1)).or_else(|| stored("Gi", 1024)).map_or_else(|| text.parse(), Ok)
    }
}

impl JsonSchema for Mebibytes {
    fn schema_name() -> Cow<'static, str> {
        "Mebibytes".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({ "type": "string", "pattern": "^(0|[1-9][0-9]*[MG]i)$" })
    }
}
