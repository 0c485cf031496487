//! Prometheus's text format. Only a model's name does not come from Sublet's own source, and so needs escaping.

use std::fmt::Display;

use sublet_proto::v1::Histogram;

pub const MEDIA_TYPE: &str = "text/plain; version=0.0.4";

#[derive(Default)]
pub struct Exposition {
    /// Each metric's name and lines. The format wants those of one metric together.
    metrics: Vec<(String, String)>,
    model_label: Option<String>,
}

impl Exposition {
    /// Gives the series that follow this label.
    pub fn label_model(&mut self, model: &str) {
        let model = model.replace('\\', r"\\").replace('"', r#"\""#).replace('\n', r"\n");
        self.model_label = Some(format!("model=\"{model}\""));
    }

    pub fn counter(&mut self, name: &str, help: &str, value: impl Display) {
        self.add("counter", name, help, self.line(name, None, value));
    }

    pub fn gauge(&mut self, name: &str, help: &str, value: impl Display) {
        self.add("gauge", name, help, self.line(name, None, value));
    }

    /// One counter or gauge for each value of `label`.
    pub fn family<L: Display, V: Display>(
        &mut self,
        kind: &str,
        name: &str,
        help: &str,
        label: &str,
        series: impl IntoIterator<Item = (L, V)>,
    ) {
        let lines = series.into_iter().map(|(key, value)| self.line(name, Some(format!("{label}=\"{key}\"")), value));
        self.add(kind, name, help, lines.collect());
    }

    pub fn histogram(&mut self, name: &str, help: &str, histogram: &Histogram) {
        let Histogram { bounds, counts, count, sum } = histogram;
        let buckets = bounds.iter().map(ToString::to_string).zip(counts).chain([("+Inf".into(), count)]);
        let bucket = |(bound, count)| self.line(&format!("{name}_bucket"), Some(format!("le=\"{bound}\"")), count);
        let totals = [self.line(&format!("{name}_sum"), None, sum), self.line(&format!("{name}_count"), None, count)];
        self.add("histogram", name, help, buckets.map(bucket).chain(totals).collect());
    }

    pub fn finish(self) -> String {
        self.metrics.into_iter().map(|(_, lines)| lines).collect()
    }

    fn line(&self, name: &str, label: Option<String>, value: impl Display) -> String {
        let labels = Vec::from_iter(self.model_label.clone().into_iter().chain(label)).join(",");
        if labels.is_empty() { format!("{name} {value}\n") } else { format!("{name}{{{labels}}} {value}\n") }
    }

    fn add(&mut self, kind: &str, name: &str, help: &str, lines: String) {
        match self.metrics.iter_mut().find(|(known, _)| known == name) {
            Some((_, earlier)) => *earlier += &lines,
            None => self.metrics.push((name.into(), format!("# HELP {name} {help}\n# TYPE {name} {kind}\n{lines}"))),
        }
    }
}
