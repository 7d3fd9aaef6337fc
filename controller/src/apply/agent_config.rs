//! Sending an agent its configuration.

use berth_core::{decide::agent_config, errors::AgentError};
use berth_shared::proto::ConfigureRequest;

use crate::{clients::agent::AgentClient, context::Context};

/// `sent` is the last configuration that this connection has carried. An equal one is not sent again.
pub async fn apply(
    context: &Context,
    agent: &AgentClient,
    sent: &mut Option<ConfigureRequest>,
) -> Result<(), AgentError> {
    let config = agent_config::decide(&context.state.read(), &agent.node);
    if sent.as_ref() != Some(&config) {
        agent.configure(config.clone()).await?;
        *sent = Some(config);
    }
    Ok(())
}
