//! The plan as people read it.

use std::fmt;

use sublet_domain::{Bytes, MemoryUse};

use super::usage::{Tenants, Usage};
use super::{Plan, Process};

impl Plan {
    /// One line for the log.
    pub fn summary(&self) -> String {
        let mode = self.mmproj_mode.map_or_else(String::new, |mode| format!(", mmproj mode {mode}{}", self.sharing()));
        let experts = match self.host_experts {
            0 => String::new(),
            layers => format!(", the experts of {layers} layers in host memory"),
        };
        let cells = self.host_cells().map_or_else(String::new, |cells| format!(", {cells}"));
        format!(
            "{}: context {}, slots {}, micro-batch {}, max draft {}{mode}{experts}{cells}; {} of {} free, with an arena of {}",
            self.device_name(),
            self.sizes.context,
            self.sizes.slots,
            self.sizes.micro_batch,
            self.sizes.draft_depth,
            self.usage.total,
            self.free,
            self.usage.arena,
        )
    }

    /// For the metrics and the web page.
    pub fn memory_use(&self) -> MemoryUse {
        let Usage { weights, cache, draft_cache, arena, tenants, encoder, contexts, pools, total: _ } = self.usage;
        let owners = vec![
            ("weights", weights),
            ("cache", cache),
            ("draft_cache", draft_cache),
            ("arena", arena),
            ("encoder", encoder),
            ("contexts", contexts),
            ("pools", pools),
        ];
        let Tenants { target, drafter, encoder, cache } = tenants;
        let tenants = vec![("target", target), ("drafter", drafter), ("encoder", encoder), ("cache", cache)];
        MemoryUse { card: self.card.clone(), owners, tenants, available: self.free }
    }

    fn host_cells(&self) -> Option<String> {
        let (tokens, size) = (self.sizes.host_context, self.host_cache);
        (tokens.0 > 0).then(|| format!("the KV cache of the oldest {tokens} tokens in {size} of pinned host memory"))
    }

    fn sharing(&self) -> &str {
        if self.encoder_process == Some(Process::Decoder) { " in the decoder's process" } else { "" }
    }

    fn device_name(&self) -> &str {
        self.card.as_deref().unwrap_or("CPU")
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { sizes, usage, .. } = self;
        writeln!(out, "Device         {}", self.device_name())?;
        writeln!(out, "Context        {} tokens (trained for {})", sizes.context, self.trained_context)?;
        if let Some(cells) = self.host_cells() {
            writeln!(out, "               {cells}")?;
        }
        writeln!(out, "Slots          {}", sizes.slots)?;
        writeln!(out, "Micro-batch    {}", sizes.micro_batch)?;
        match sizes.draft_depth {
            0 => writeln!(out, "Drafts         off")?,
            depth => writeln!(out, "Drafts         up to {depth} tokens")?,
        }
        if let Some(mode) = self.mmproj_mode {
            writeln!(out, "Mmproj mode    {mode}{}", self.sharing())?;
        }
        if self.host_experts > 0 {
            writeln!(out, "Experts        those of {} layers in host memory", self.host_experts)?;
        }
        for (index, (operation, form)) in self.forms.list().iter().enumerate() {
            writeln!(out, "{:15}{operation}: {form}", if index == 0 { "Kernels" } else { "" })?;
        }

        writeln!(out, "\n{:>46}", "MiB")?;
        let mut row = |name: &str, size: Bytes, width: usize| match size {
            Bytes(0) => Ok(()),
            _ => writeln!(out, "{name:<width$}{:>7}", size.as_mib()),
        };
        const MAIN: usize = 39;
        const INNER: usize = 30;
        row("Weights", usage.weights, MAIN)?;
        row("KV cache and recurrent state", usage.cache, MAIN)?;
        row("Drafters' caches", usage.draft_cache, MAIN)?;
        row("Arena, used in turn by", usage.arena, MAIN)?;
        row("  the model's compute buffer", usage.tenants.target, INNER)?;
        row("  a drafter's compute buffer", usage.tenants.drafter, INNER)?;
        row("  more of the KV cache", usage.tenants.cache, INNER)?;
        row("  the vision encoder", usage.tenants.encoder, INNER)?;
        row("Vision encoder, outside the arena", usage.encoder, MAIN)?;
        row("CUDA contexts", usage.contexts, MAIN)?;
        row("CUDA pools, cuBLAS and graphs", usage.pools, MAIN)?;
        row("Total", usage.total, MAIN)?;
        row("Kept spare (--fit-target)", self.spare, MAIN)?;
        row("Free", self.free, MAIN)
    }
}
