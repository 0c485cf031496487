//! The report as text.

use std::fmt;

use crate::measure::Better;
use crate::reply::Miss;
use crate::report::{Figures, Outcome, Report, Row};
use crate::statistics::Summary;

impl fmt::Display for Report {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        for server in &self.servers {
            writeln!(out, "{}: {}", server.name, server.url)?;
        }
        let runs = self.settings.runs;
        writeln!(out, "median (min to max) of {runs} {}\n", if runs == 1 { "run" } else { "runs" })?;

        let names: Vec<_> = self.servers.iter().map(|server| server.name.to_owned()).collect();
        let mut header = [vec!["measure".into(), "unit".into()], names.clone()].concat();
        if names.len() == 2 {
            header.extend([names.join(" / "), "better".into()]);
        }
        let lines: Vec<_> = [header].into_iter().chain(self.measures.iter().flat_map(Row::lines)).collect();
        let width = |column| lines.iter().filter_map(|line| line.get(column).map(String::len)).max().unwrap_or(0);
        for line in &lines {
            let cells: String = line.iter().enumerate().map(|(at, cell)| format!("{cell:0$}  ", width(at))).collect();
            writeln!(out, "{}", cells.trim_end())?;
        }

        let mut notes = self.notes.clone();
        for row in &self.measures {
            for (name, outcome) in names.iter().zip(&row.results) {
                let own = match outcome {
                    Outcome::Measured(figures) => figures.notes.clone(),
                    Outcome::Missed(miss) => vec![miss.to_string()],
                };
                notes.extend(own.iter().map(|note| format!("{}, {name}: {note}", row.name)));
            }
        }
        if notes.is_empty() { Ok(()) } else { writeln!(out, "\n{}", notes.join("\n")) }
    }
}

impl Row {
    /// The row on one line.
    pub fn brief(&self) -> String {
        let cell = |outcome: &Outcome| match outcome {
            Outcome::Measured(figures) => spread(&figures.summary, 1.0),
            Outcome::Missed(miss) => miss.to_string(),
        };
        format!("{}, {}: {}", self.name, self.unit, self.results.iter().map(cell).collect::<Vec<_>>().join(" | "))
    }

    fn lines(&self) -> Vec<Vec<String>> {
        let mut line = vec![self.name.clone(), self.unit.into()];
        line.extend(self.results.iter().map(|outcome| match outcome {
            Outcome::Measured(figures) => spread(&figures.summary, 1.0),
            Outcome::Missed(Miss::Refused(_)) => "refused".into(),
            Outcome::Missed(Miss::Failed(_)) => "failed".into(),
        }));
        if let Some(ratio) = self.ratio {
            line.extend([format!("{ratio:.3}"), if self.better == Better::Higher { "higher" } else { "lower" }.into()]);
        }
        let acceptance = self.detail("drafts accepted", "%", 100.0, |figures| figures.draft_acceptance.as_ref());
        let speed = self.detail("prompt speed", "tok/s", 1.0, |figures| figures.prompt_tokens_per_second.as_ref());
        [Some(line), acceptance, speed].into_iter().flatten().collect()
    }

    /// A line below the measure's own, if any server has the figure.
    fn detail(
        &self,
        name: &str,
        unit: &str,
        scale: f64,
        pick: fn(&Figures) -> Option<&Summary>,
    ) -> Option<Vec<String>> {
        let summaries = self.results.iter().map(|outcome| match outcome {
            Outcome::Measured(figures) => pick(figures),
            Outcome::Missed(_) => None,
        });
        summaries.clone().flatten().next()?;
        let cells = summaries.map(|summary| summary.map_or_else(|| "-".into(), |summary| spread(summary, scale)));
        Some([format!("  {name}"), unit.into()].into_iter().chain(cells).collect())
    }
}

fn spread(summary: &Summary, scale: f64) -> String {
    format!("{:.1} ({:.1} to {:.1})", summary.median * scale, summary.min * scale, summary.max * scale)
}
