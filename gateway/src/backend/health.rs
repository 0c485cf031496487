//! Asks each service whether it is well.

use sublet_domain::Error;
use tonic::transport::Channel;
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::health_client::HealthClient;

use super::Backend;
use crate::limits;

impl Backend {
    /// Fails, naming each service that cannot take a request now.
    pub async fn health(&self) -> Result<(), Error> {
        // With several models a request waits for its own.
        if self.config.switchboard.is_some() {
            return Ok(());
        }
        let complaints: Vec<String> =
            self.services().await.into_iter().filter_map(|(_, complaint)| complaint).collect();
        if complaints.is_empty() { Ok(()) } else { Err(Error::Unavailable(complaints.join("; "))) }
    }

    /// Each service's name, and what is wrong with it. One that sleeps can take a request.
    pub async fn services(&self) -> Vec<(&'static str, Option<String>)> {
        let names = || ["decoder"].into_iter().chain(self.encoder.as_ref().map(|_| "encoder"));
        self.without_waking(self.ask_services(), |_| names().map(|name| (name, None)).collect()).await
    }

    pub(super) async fn ask_services(&self) -> Vec<(&'static str, Option<String>)> {
        let ask = async |name, channel: Option<&Channel>| Some((name, complaint(name, channel?).await));
        let answers: [_; 2] =
            tokio::join!(ask("decoder", Some(&self.decoder)), ask("encoder", self.encoder.as_ref())).into();
        let mut answers: Vec<_> = answers.into_iter().flatten().collect();
        if self.config.supervision.borrow().starting && answers.iter().all(|(_, complaint)| complaint.is_none()) {
            answers.iter_mut().for_each(|(name, complaint)| *complaint = Some(format!("the {name} is starting")));
        }
        answers
    }
}

pub(super) async fn complaint(service: &str, channel: &Channel) -> Option<String> {
    let mut client = HealthClient::new(channel.clone());
    let state = match tokio::time::timeout(limits::HEALTH_TIME, client.check(HealthCheckRequest::default())).await {
        Ok(Ok(answer)) if answer.get_ref().status() == ServingStatus::Serving => return None,
        Ok(Ok(_)) => "is not ready: it is loading, stuck or stopping",
        Ok(Err(_)) => "is not running",
        Err(_) => "does not answer",
    };
    Some(format!("the {service} {state}"))
}
