//! Learns how each GPU's SMs split into groups, once for each driver and set of GPUs.

use std::{convert::Infallible, time::Duration};

use aliquot_crds::GpuUuid;
use serde::{Deserialize, Serialize};

use crate::{
    agent::{Agent, node::Node},
    cuda::{self, Program, survey::Splits},
};

const DEADLINE: Duration = Duration::from_mins(1);
const RETRY: Duration = Duration::from_secs(15);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(in crate::agent) struct Survey {
    driver_version: String,
    gpus: Vec<GpuUuid>,
    pub(in crate::agent) splits: Splits,
}

pub(in crate::agent) async fn keep_survey(agent: &Agent) -> Infallible {
    let mut updates = agent.node.updates();
    loop {
        let due = due(&agent.node.lock());
        let Some(survey) = due else {
            updates.next().await;
            continue;
        };
        match cuda::finding(Program::Survey.command(), DEADLINE).await {
            Ok(splits) => agent.node.update(|node| {
                node.survey_obstacle = None;
                node.amend_record(|record| record.survey = Some(Survey { splits, ..survey }));
            }),
            Err(obstacle) => {
                tracing::warn!("cannot count the SMs: {obstacle:#}");
                agent.node.update(|node| node.survey_obstacle = Some(format!("{obstacle:#}")));
                tokio::time::sleep(RETRY).await;
            }
        }
    }
}

/// The survey to make, with no splits yet.
fn due(node: &Node) -> Option<Survey> {
    let inventory = node.usable_driver().ok()?;
    let (driver_version, gpus) = (&inventory.driver_version, inventory.gpus.iter().map(|gpu| &gpu.uuid));
    let is_current = |last: &Survey| &last.driver_version == driver_version && gpus.clone().eq(&last.gpus);
    (!node.record.survey.as_ref().is_some_and(is_current)).then(|| Survey {
        driver_version: driver_version.clone(),
        gpus: gpus.cloned().collect(),
        splits: Splits::new(),
    })
}
