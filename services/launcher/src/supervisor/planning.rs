//! Gets a model its memory plan: from an earlier start, or from a child.

use std::ffi::OsString;
use std::time::Instant;

use super::keeper;
use super::recall::Recall;
use crate::Error;
use crate::plan::Plan;
use crate::role::Role;
use crate::settings::Settings;

/// A plan, and where it is kept for the next start.
pub struct Planned {
    pub plan: Plan,
    recall: Option<Recall>,
}

impl Planned {
    pub async fn find(settings: &Settings, words: &[OsString]) -> Result<Self, Error> {
        let (began, recall) = (Instant::now(), Recall::new(settings).await);
        let (plan, how) = match recall.as_ref().and_then(|recall| recall.plan(settings)) {
            Some(plan) => (plan, "found the memory plan of an earlier start"),
            None => {
                let plan = anew(settings, words).await?;
                recall.iter().for_each(|recall| recall.keep(&plan, settings));
                (plan, "made the memory plan")
            }
        };
        tracing::info!("{how} in {:.2?}", began.elapsed());
        tracing::info!("{}", plan.summary());
        Ok(Self { plan, recall })
    }

    /// After a start that has failed, the next one plans anew.
    pub(super) fn distrust(&self) {
        self.recall.iter().for_each(Recall::forget);
    }
}

/// Has a short-lived child make the plan, so that the launcher never holds a CUDA context.
async fn anew(settings: &Settings, words: &[OsString]) -> Result<Plan, Error> {
    let child = Role::Plan.command(words, settings, None)?.spawn().map_err(Error::system("start the memory plan"))?;
    let output = child.wait_with_output().await.map_err(Error::system("wait for the memory plan"))?;
    if !output.status.success() {
        return Err(keeper::death(Role::Plan, output.status));
    }
    serde_json::from_slice(&output.stdout).map_err(Error::system("read the memory plan"))
}
