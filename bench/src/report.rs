//! Rows of figures, as a table or as JSON.

use std::io::{self, Write};

use farput::Backend;
use serde_json::{Value, json};

/// What a row should reach on a quiet machine. A miss is shown, and is no error.
#[derive(Clone, Copy)]
pub enum Target {
    /// This many times the reference, or less.
    AtMost(f64),
    /// This many times the reference, or more.
    AtLeast(f64),
    /// No more than this above the reference, in the row's unit.
    Within(f64),
    /// Less than this, in the row's unit.
    Under(f64),
    /// More than this, in the row's unit.
    #[cfg_attr(not(feature = "cuda"), allow(dead_code, reason = "only a GPU's rows have one"))]
    Over(f64),
}

/// One figure, beside the floor or peer that was measured with it.
#[derive(Clone)]
pub struct Row {
    name: String,
    value: f64,
    unit: &'static str,
    reference: Option<(String, f64)>,
    target: Option<Target>,
}

impl Row {
    pub fn new(name: impl Into<String>, value: f64, unit: &'static str) -> Self {
        Self { name: name.into(), value, unit, reference: None, target: None }
    }

    /// Sets the floor or peer, in the row's unit, if this machine has it.
    pub fn beside(self, name: impl Into<String>, value: impl Into<Option<f64>>) -> Self {
        Self { reference: value.into().map(|value| (name.into(), value)), ..self }
    }

    pub fn target(self, target: impl Into<Option<Target>>) -> Self {
        Self { target: target.into(), ..self }
    }

    fn ratio(&self) -> Option<f64> {
        self.reference.as_ref().map(|(_, reference)| self.value / reference)
    }

    /// The target in words, and whether it is met. One that lacks its reference does not apply.
    fn verdict(&self) -> Option<(String, bool)> {
        Some(match self.target? {
            Target::AtMost(ratio) => (format!("<= {ratio}x"), self.ratio()? <= ratio),
            Target::AtLeast(ratio) => (format!(">= {ratio}x"), self.ratio()? >= ratio),
            Target::Within(margin) => {
                let excess = self.value - self.reference.as_ref()?.1;
                (format!("<= +{margin} {}", self.unit), excess <= margin)
            }
            Target::Over(limit) => (format!("> {limit} {}", self.unit), self.value > limit),
            Target::Under(limit) => (format!("< {limit} {}", self.unit), self.value < limit),
        })
    }

    fn to_json(&self) -> Value {
        let reference = self.reference.as_ref();
        json!({
            "name": self.name,
            "value": self.value,
            "unit": self.unit,
            "reference": reference.map(|(name, value)| json!({ "name": name, "value": value })),
            "ratio": self.ratio(),
            "target": self.verdict().map(|(text, met)| json!({ "text": text, "met": met })),
        })
    }

    fn to_cells(&self) -> [String; 7] {
        let (peer, floor) = self.reference.clone().map(|(name, v)| (name, figure(v))).unzip();
        let verdict = |(text, met)| format!("{text}: {}", if met { "met" } else { "MISSED" });
        [
            Some(self.name.clone()),
            Some(figure(self.value)),
            floor,
            Some(self.unit.into()),
            self.ratio().map(figure),
            peer,
            self.verdict().map(verdict),
        ]
        .map(Option::unwrap_or_default)
    }
}

/// Three significant digits, or all those before the point.
fn figure(value: f64) -> String {
    let decimals = (2.0 - value.abs().log10().floor()).clamp(0.0, 3.0) as usize;
    format!("{value:.decimals$}")
}

/// What a section found.
#[derive(Clone, Default)]
pub struct Outcome {
    pub rows: Vec<Row>,
    pub skipped: Vec<String>,
}

/// Prints each section's table as it ends, or one JSON document after the last.
pub struct Report {
    quick: bool,
    json: Option<(Value, Vec<Value>)>,
}

impl Report {
    pub fn start(
        json: bool,
        quick: bool,
        backend: Option<Backend>,
        pes: usize,
        launched: bool,
    ) -> io::Result<Self> {
        let version = env!("CARGO_PKG_VERSION");
        let backend = backend.map(|backend| backend.to_string()).unwrap_or_default();
        let kind = if launched { "processes" } else { "threads" };
        if json {
            let head = json!({
                "version": version, "backend": backend, "pes": pes, "pes_are": kind,
                "quick": quick, "optimised": !cfg!(debug_assertions),
            });
            return Ok(Self { quick, json: Some((head, Vec::new())) });
        }
        writeln!(io::stdout(), "farput {version}: {pes} PEs ({kind}) over {backend}")?;
        if quick || cfg!(debug_assertions) {
            let cause = if quick { "a quick run" } else { "a build without --release" };
            writeln!(
                io::stdout(),
                "This is {cause}: its data is checked, but its figures mean little."
            )?;
        }
        Ok(Self { quick, json: None })
    }

    pub fn add(&mut self, name: &str, about: &str, outcome: &Outcome) -> io::Result<()> {
        let judged = |row: &Row| row.clone().target(row.target.filter(|_| !self.quick));
        let rows: Vec<Row> = outcome.rows.iter().map(judged).collect();
        if let Some((_, sections)) = &mut self.json {
            let rows: Vec<Value> = rows.iter().map(Row::to_json).collect();
            sections.push(json!({ "name": name, "rows": rows, "skipped": outcome.skipped }));
            return Ok(());
        }
        let mut out = io::stdout().lock();
        write!(out, "\n{name}: {about}\n{}", table(&rows))?;
        outcome.skipped.iter().try_for_each(|reason| writeln!(out, "  skipped: {reason}"))
    }

    pub fn finish(self) -> io::Result<()> {
        let Some((mut document, sections)) = self.json else { return Ok(()) };
        document["sections"] = sections.into();
        writeln!(io::stdout(), "{document:#}")
    }
}

fn table(rows: &[Row]) -> String {
    let head = ["", "farput", "reference", "", "ratio", "reference is", "target"].map(String::from);
    let head = (!rows.is_empty()).then_some(head);
    let lines: Vec<[String; 7]> = head.into_iter().chain(rows.iter().map(Row::to_cells)).collect();
    crate::columns::lay_out(&lines, &[1, 2, 4])
}

#[cfg(test)]
mod tests {
    use super::Target::{AtLeast, AtMost, Over, Under, Within};
    use super::{Row, table};

    #[test]
    fn each_kind_of_target_can_be_met_and_missed() {
        let met = |target| Row::new("", 12.0, "ns").beside("", 10.0).target(target).verdict();
        let lenient = [AtMost(1.25), AtLeast(1.15), Within(2.0), Under(12.5), Over(11.5)];
        let strict = [AtMost(1.15), AtLeast(1.25), Within(1.9), Under(12.0), Over(12.0)];
        assert_eq!(lenient.map(|target| met(target).unwrap().1), [true; 5]);
        assert_eq!(strict.map(|target| met(target).unwrap().1), [false; 5]);
        assert!(Row::new("", 1.0, "ns").target(AtMost(1.0)).verdict().is_none());
    }

    #[test]
    fn columns_line_up() {
        let put = Row::new("put", 1.5, "ns").beside("store", 0.75).target(AtMost(1.5));
        let lines = [
            "           farput  reference      ratio  reference is  target",
            "  put        1.50      0.750  ns   2.00  store         <= 1.5x: MISSED",
            "  barrier    1234             µs\n",
        ];
        assert_eq!(table(&[put, Row::new("barrier", 1234.4, "µs")]), lines.join("\n"));
    }
}
