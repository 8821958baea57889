//! The two webhooks for fractional pods.

use std::borrow::Cow;

use k8s_openapi::api::authorization::v1::SubjectAccessReview;
use kube::{Api, api::PostParams};
use serde_json::json;
use tokio::time::timeout;

use super::{
    call::{Call, DEADLINE, Decision},
    claims, mutation,
    patch::Mutation,
    policies::Policies,
    validation::Review,
};
use crate::pod::PodOutline;

pub(super) async fn mutate(call: Call<PodOutline>) -> Decision {
    let review @ Review { config, pod, old, .. } = review(&call)?;
    if let Some(old) = old {
        let mut mutation = mutation::for_edit(pod, old, config);
        claims::restore(&mut mutation, pod, old, config);
        return Ok(mutation);
    }
    review.check_before_others()?;
    let mut mutation = mutation::for_new_pod(pod, config);
    // A pod with some other claim comes here too, and an invalid policy must not stop it.
    let pod = match pod.fractional_containers(call.prefix()).count() {
        0 => Cow::Borrowed(pod),
        _ => Policies::of(&call).await?.add_defaults(&mut mutation, pod, config),
    };
    let uses_dra = call.config.uses_dra();
    if pod.awaits_stock_scheduler() && uses_dra != Some(false) {
        uses_dra.ok_or("the operator is still finding out whether the cluster supports DRA; try again")?;
        let specs = claims::look_up(&call.context.client, call.namespace(), &pod).await;
        claims::add(&mut mutation, &pod, config, &claims::classes(specs))?;
    }
    Ok(mutation)
}

pub(super) async fn validate(call: Call<PodOutline>) -> Decision {
    let review = review(&call)?;
    if call.request.kind.kind == "Binding" {
        return review.judge_binding().map(|allowed| Mutation::of_warnings(allowed.warnings));
    }
    let mut allowed = review.judge()?;
    if allowed.raises_request && !may_raise(&call).await? {
        return Err(
            "raising the request of a placed pod passes by KAI's quota, so it needs the verb update on \
                    gpufractions/request; ask for the ClusterRole aliquot-resize, or raise only the limit"
                .into(),
        );
    }
    if allowed.lowers_request && may_raise(&call).await == Ok(false) {
        let warning =
            "you cannot undo a lower request, because raising it again needs the ClusterRole aliquot-resize";
        allowed.warnings.push(warning.into());
    }
    // This comes last, because it reserves quota.
    if !review.is_by_binder() {
        super::policies::admit_pod(&call).await?;
    }
    Ok(Mutation::of_warnings(allowed.warnings))
}

fn review(call: &Call<PodOutline>) -> Result<Review<'_>, String> {
    Ok(Review {
        config: &call.config.spec,
        user: call.user(),
        pod: call.object()?,
        old: call.request.old_object.as_ref(),
    })
}

async fn may_raise(call: &Call<PodOutline>) -> Result<bool, String> {
    let (request, user) = (&call.request, &call.request.user_info);
    let question = serde_json::from_value(json!({ "spec": {
            "user": user.username, "uid": user.uid, "groups": user.groups, "extra": user.extra,
            "resourceAttributes": {
                "verb": "update", "group": "aliquot.dev", "resource": "gpufractions", "subresource": "request",
                "namespace": request.namespace, "name": request.name,
            },
        } }));
    let ask = async {
        let reviews = Api::<SubjectAccessReview>::all(call.context.client.clone());
        anyhow::Ok(timeout(DEADLINE, reviews.create(&PostParams::default(), &question?)).await??)
    };

    let answer = ask
        .await
        .map_err(|error| format!("cannot check the permission to raise a request ({error}); try again"))?;
    Ok(answer.status.is_some_and(|status| status.allowed))
}
