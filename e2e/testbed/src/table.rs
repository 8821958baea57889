//! The table of measurements and goals that benchmarks and hardware checks print.

use std::fmt;

#[derive(Default)]
pub struct Table {
    check: &'static str,
    rows: Vec<[String; 5]>,
    failed: bool,
}

impl Table {
    pub fn begin(&mut self, check: &'static str) {
        self.check = check;
    }

    pub fn row(
        &mut self,
        what: impl fmt::Display,
        measured: impl fmt::Display,
        goal: impl fmt::Display,
        passed: bool,
    ) {
        self.add(what, measured, goal, if passed { "ok" } else { "FAILED" });
        self.failed |= !passed;
    }

    /// A figure that has no goal.
    pub fn note(&mut self, what: impl fmt::Display, measured: impl fmt::Display) {
        self.add(what, measured, "", "-");
    }

    fn add(
        &mut self,
        what: impl fmt::Display,
        measured: impl fmt::Display,
        goal: impl fmt::Display,
        result: &str,
    ) {
        eprintln!("  {what}: {measured} ({result})");
        self.rows.push([
            self.check.into(),
            what.to_string(),
            measured.to_string(),
            goal.to_string(),
            result.into(),
        ]);
    }

    pub fn equal<T: PartialEq + fmt::Display + ?Sized>(
        &mut self,
        what: impl fmt::Display,
        measured: &T,
        goal: &T,
    ) {
        self.row(what, measured, goal, measured == goal);
    }

    pub fn at_most(&mut self, what: impl fmt::Display, measured: u64, most: u64) {
        self.row(what, measured, format_args!("at most {most}"), measured <= most);
    }

    /// The same as [`Self::at_most`], for a figure with decimals.
    pub fn up_to(&mut self, what: impl fmt::Display, measured: f64, most: f64) {
        self.row(what, format_args!("{measured:.2}"), format_args!("at most {most}"), measured <= most);
    }

    pub fn under(&mut self, what: impl fmt::Display, measured: f64, goal: f64) {
        self.row(what, format_args!("{measured:.2}"), format_args!("under {goal}"), measured < goal);
    }

    /// Prints the table, and fails if a goal was missed.
    pub fn conclude(&self) -> anyhow::Result<()> {
        println!("\n{self}");
        anyhow::ensure!(!self.failed, "some goals were missed");
        Ok(())
    }
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let header = ["CHECK", "WHAT", "MEASURED", "GOAL", "RESULT"].map(String::from);
        let rows = || [&header].into_iter().chain(&self.rows);
        let widths =
            [0, 1, 2, 3, 4].map(|column| rows().map(|row| row[column].chars().count()).max().unwrap_or(0));
        for row in rows() {
            let cells: Vec<_> =
                row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}")).collect();
            writeln!(f, "{}", cells.join("  ").trim_end())?;
        }
        Ok(())
    }
}
