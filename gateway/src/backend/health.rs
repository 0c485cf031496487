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
        let encoder = async { complaint("encoder", self.encoder.as_ref()?).await };
        let complaints: [_; 2] = tokio::join!(complaint("decoder", &self.decoder), encoder).into();
        let complaints: Vec<String> = complaints.into_iter().flatten().collect();
        if complaints.is_empty() { Ok(()) } else { Err(Error::Unavailable(complaints.join("; "))) }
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
