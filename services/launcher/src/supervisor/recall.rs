//! The memory plan of an earlier start. Making one takes a CUDA context and the self-check, and so seconds.

use std::path::Path;
use std::process::Stdio;
use std::time::Duration;
use std::{env, fs};

use serde::{Deserialize, Serialize};
use sublet_domain::Bytes;
use sublet_encoder::Mode;
use sublet_llama::DeviceChoice;
use sublet_memo::Memo;
use tokio::process::Command;
use tokio::time::timeout;

use crate::device;
use crate::flags::WantedDevice;
use crate::plan::{Plan, available_on_host};
use crate::settings::Settings;

/// The variables that may change a plan without changing a flag.
const VARIABLES: [&str; 4] = ["CUDA_", "GGML_", "LD_", "SUBLET_"];
/// So little more free memory is no reason to plan again.
const NEGLIGIBLE: Bytes = Bytes::mib(32);
const SURVEY_TIME: Duration = Duration::from_secs(2);

/// The place of the plan for these flags, files and cards, and what is free now.
pub(super) struct Recall {
    memo: Memo,
    free: Free,
}

#[derive(Clone, Serialize, Deserialize)]
struct Free {
    host: Bytes,
    cards: Vec<Bytes>,
}

#[derive(Serialize, Deserialize)]
struct Kept {
    plan: Plan,
    /// What was free just before it was made, unless other models were loaded.
    free: Option<Free>,
}

impl Recall {
    pub async fn new(settings: &Settings) -> Option<Self> {
        let flags = &settings.flags;
        let cards = if flags.compute.device() == WantedDevice::Cpu { None } else { survey().await };
        let (names, cards): (Vec<_>, _) = cards.into_iter().flatten().unzip();
        let mut variables: Vec<_> = env::vars_os().collect();
        variables.retain(|(name, _)| VARIABLES.iter().any(|start| name.to_string_lossy().starts_with(start)));
        variables.sort();
        let plugin = match device::choice(Some("")) {
            Ok(DeviceChoice::Cuda { plugin }) => stamp(&plugin),
            _ => None,
        };
        // Ports differ from start to start under a proxy that gives them out.
        let planned = format!("{flags:?}").replace(&format!("{:?}", flags.serving), "");
        let machine = format!("{:?}", (stamp("/proc/self/exe".as_ref())?, plugin, names, variables));
        let memo = Memo::of("plans", &[&planned, &format!("{:?}", settings.files), &machine])?;
        Some(Self { memo, free: Free { host: available_on_host().ok()?, cards } })
    }

    /// The earlier plan, if it would be made again.
    pub fn plan(&self, settings: &Settings) -> Option<Plan> {
        let Kept { plan, free } = serde_json::from_slice(&self.memo.read()?).ok()?;
        let candidates = match settings.assumed_free {
            Some(free) => vec![free],
            // Which of the cards CUDA takes is not known here, so the change of each counts.
            None => {
                let changes = free.as_ref()?.of(&plan).iter().zip(self.free.of(&plan));
                changes.map(|(then, now)| (plan.available + *now).saturating_sub(*then)).collect()
            }
        };
        let (least, most) = (*candidates.iter().min()?, *candidates.iter().max()?);
        let limited = |free| settings.flags.memory.within_limit(free);
        // The best sizes within a budget are also the best within any smaller one that holds them.
        let is_best = plan.is_ample || limited(most) <= plan.free + NEGLIGIBLE;
        let holds = is_best && plan.usage.total + plan.spare <= limited(least);
        let can_pin = plan.host_cache.0 <= self.free.host.0 / 2;
        (holds && can_pin).then(|| Plan { available: least, free: limited(least), ..plan })
    }

    /// A plan that came with a warning is made again, so that the warning is given again, or its cause has passed.
    pub fn keep(&self, plan: &Plan, settings: &Settings) {
        let lost_encoder = plan.mmproj_mode == Some(Mode::Cpu) && !settings.mmproj_modes().contains(&Mode::Cpu);
        if lost_encoder || plan.forms.has_failures() || plan.sizes.context > plan.trained_context {
            return self.forget();
        }
        if let Ok(kept) = serde_json::to_vec(&Kept {
            plan: plan.clone(),
            free: settings.assumed_free.is_none().then(|| self.free.clone()),
        }) {
            self.memo.write(&kept);
        }
    }

    pub fn forget(&self) {
        self.memo.forget();
    }
}

impl Free {
    fn of(&self, plan: &Plan) -> &[Bytes] {
        if plan.card.is_some() { &self.cards } else { std::slice::from_ref(&self.host) }
    }
}

fn stamp(program: &Path) -> Option<String> {
    let status = fs::metadata(program).ok()?;
    Some(format!("{} {:?}", status.len(), status.modified().ok()?))
}

/// Each card with its driver, and its free memory. CUDA itself would tell that only to a process with a context.
async fn survey() -> Option<Vec<(String, Bytes)>> {
    let mut command = Command::new("nvidia-smi");
    command.args(["--query-gpu=uuid,driver_version,memory.free", "--format=csv,noheader,nounits"]);
    let output = timeout(SURVEY_TIME, command.stdin(Stdio::null()).kill_on_drop(true).output()).await.ok()?.ok()?;
    let card = |line: &str| {
        let (name, mib) = line.rsplit_once(',')?;
        Some((name.to_owned(), Bytes::mib(mib.trim().parse().ok()?)))
    };
    String::from_utf8_lossy(&output.stdout).lines().map(card).collect()
}
