//! What one claim books, and the `ResourceClaimTemplate` that is named after it.

use serde_json::{Value, json};

use super::{COMPUTE, DRIVER, MEMORY, SEATS, SEATS_OF_AN_EMPTY_GPU, class_of};
use crate::{ComputeMode, Mebibytes};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    /// On each GPU.
    pub memory: Mebibytes,
    pub mode: ComputeMode,
    /// Only sm-sharing books compute, because time shares are weights.
    pub compute_percent: u32,
    pub gpus: u32,
}

impl Shape {
    /// Begins the names of our templates, and of the claims that admission adds to a pod.
    pub const PREFIX: &str = "aliquot-";
    /// The scheduler tries the GPUs of a node in every order, which soon takes too long.
    pub const MOST_GPUS: u32 = 16;

    /// For example `aliquot-8gi-time-slicing`, or `aliquot-8gi-sm-sharing-25percent-2gpus`.
    pub fn template_name(&self) -> String {
        let mut words = vec![self.memory.to_string().to_lowercase(), self.mode.to_string()];
        words.extend((self.compute_percent > 0).then(|| format!("{}percent", self.compute_percent)));
        words.extend((self.gpus > 1).then(|| format!("{}gpus", self.gpus)));
        format!("{}{}", Self::PREFIX, words.join("-"))
    }

    /// Parses a template's name. Anyone can create a template with such a name, so only a claim's allocation says
    /// what was really booked.
    pub fn of_template(name: &str) -> Option<Self> {
        let (memory, rest) = name.strip_prefix(Self::PREFIX)?.split_once('-')?;
        let number = |unit| rest.split('-').find_map(|word| word.strip_suffix(unit)?.parse().ok());
        let shape = Self {
            memory: memory.replace('m', "M").replace('g', "G").parse().ok()?,
            mode: if rest.starts_with("sm-") { ComputeMode::SmSharing } else { ComputeMode::TimeSlicing },
            compute_percent: number("percent").unwrap_or(0),
            gpus: number("gpus").unwrap_or(1),
        };
        (shape.template_name() == name && (1..=Self::MOST_GPUS).contains(&shape.gpus)).then_some(shape)
    }

    pub fn template(&self) -> Value {
        let mut amounts = json!({ MEMORY: self.memory });
        if self.mode == ComputeMode::SmSharing {
            amounts[SEATS] = SEATS_OF_AN_EMPTY_GPU.to_string().into();
        }
        if self.compute_percent > 0 {
            amounts[COMPUTE] = self.compute_percent.to_string().into();
        }
        // One request with a count can be given the same GPU twice, so each GPU has a request of its own.
        let exactly = json!({ "deviceClassName": class_of(self.mode), "capacity": { "requests": amounts } });
        let requests =
            (0..self.gpus).map(|index| json!({ "name": format!("gpu-{index}"), "exactly": exactly }));
        let mut devices = json!({ "requests": requests.collect::<Value>() });
        if self.gpus > 1 {
            devices["constraints"] = json!([{ "distinctAttribute": format!("{DRIVER}/uuid") }]);
        }
        json!({ "metadata": { "name": self.template_name() }, "spec": { "spec": { "devices": devices } } })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_gives_its_shape_back_and_no_other_spelling_gives_one() {
        let shape =
            Shape { memory: Mebibytes(8192), mode: ComputeMode::SmSharing, compute_percent: 25, gpus: 2 };
        let small =
            Shape { memory: Mebibytes(1), mode: ComputeMode::TimeSlicing, compute_percent: 0, gpus: 1 };
        for (shape, name) in
            [(shape, "aliquot-8gi-sm-sharing-25percent-2gpus"), (small, "aliquot-1mi-time-slicing")]
        {
            assert_eq!((shape.template_name().as_str(), Shape::of_template(name)), (name, Some(shape)));
        }
        for end in ["8gi", "1024mi-time-slicing", "8gi-time-slicing-0gpus", "8gi-time-slicing-4000000000gpus"]
        {
            assert_eq!(Shape::of_template(&format!("aliquot-{end}")), None, "{end}");
        }
    }
}
