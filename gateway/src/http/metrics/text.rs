//! Prometheus's text format. Every name, label and help text comes from Sublet's own source, so none needs escaping.

use std::fmt::Display;

use sublet_proto::v1::Histogram;

pub const MEDIA_TYPE: &str = "text/plain; version=0.0.4";

#[derive(Default)]
pub struct Exposition(pub String);

impl Exposition {
    pub fn counter(&mut self, name: &str, help: &str, value: impl Display) {
        self.0 += &format!("{}{name} {value}\n", head("counter", name, help));
    }

    pub fn gauge(&mut self, name: &str, help: &str, value: impl Display) {
        self.0 += &format!("{}{name} {value}\n", head("gauge", name, help));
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
        self.0 += &head(kind, name, help);
        self.0.extend(series.into_iter().map(|(key, value)| format!("{name}{{{label}=\"{key}\"}} {value}\n")));
    }

    pub fn histogram(&mut self, name: &str, help: &str, histogram: &Histogram) {
        let Histogram { bounds, counts, count, sum } = histogram;
        self.0 += &head("histogram", name, help);
        self.0.extend(
            bounds.iter().zip(counts).map(|(bound, count)| format!("{name}_bucket{{le=\"{bound}\"}} {count}\n")),
        );
        self.0 += &format!("{name}_bucket{{le=\"+Inf\"}} {count}\n{name}_sum {sum}\n{name}_count {count}\n");
    }
}

fn head(kind: &str, name: &str, help: &str) -> String {
    format!("# HELP {name} {help}\n# TYPE {name} {kind}\n")
}
