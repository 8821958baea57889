//! Reads what the scheduler has allocated to a claim. Only this counts, whatever the claim or its template is named.

use aliquot_crds::{
    ComputeMode, GpuUuid,
    dra::{self, COMPUTE, DRIVER, MEMORY, SEATS, SEATS_OF_AN_EMPTY_GPU},
};
use aliquot_model::{Booking, Claim, RequestId};
use anyhow::{Context, ensure};
use k8s_openapi::api::resource::v1::{DeviceRequestAllocationResult, ResourceClaim};
use kube::ResourceExt;

pub(super) fn read(object: &ResourceClaim, node: &str, device_kind: &str) -> anyhow::Result<Claim> {
    let devices = object.status.as_ref().and_then(|status| status.allocation.as_ref()?.devices.as_ref());
    let results = devices.into_iter().flat_map(|devices| devices.results.iter().flatten());
    let (mut mode, mut bookings) = (None, Vec::<Booking>::new());
    for result in results.filter(|result| result.driver == DRIVER) {
        ensure!(result.pool == node, "the claim is allocated on {}; delete the pod", result.pool);
        let (own_mode, booking) =
            read_one(object, result).with_context(|| format!("request {}", result.request))?;
        ensure!(
            *mode.get_or_insert(own_mode) == own_mode,
            "the claim's requests differ in mode; use a claim for each"
        );
        ensure!(
            bookings.iter().all(|other| (&other.id, &other.gpu) != (&booking.id, &booking.gpu)),
            "request {} was given the same GPU twice; in place of a count, write one request for each GPU, under the \
             constraint distinctAttribute: {DRIVER}/uuid",
            result.request
        );
        bookings.push(booking);
    }
    Ok(Claim {
        uid: object.uid().unwrap_or_default(),
        namespace: object.namespace().unwrap_or_default(),
        name: object.name_any(),
        mode: mode.context("the claim has no GPU of ours; delete the pod")?,
        device_kind: device_kind.into(),
        bookings,
    })
}

fn read_one(
    object: &ResourceClaim,
    result: &DeviceRequestAllocationResult,
) -> anyhow::Result<(ComputeMode, Booking)> {
    ensure!(
        result.admin_access != Some(true),
        "adminAccess books nothing, so there is no limit to hold; remove it"
    );
    let amount = |name: &str| {
        let amount = result.consumed_capacity.as_ref().and_then(|amounts| amounts.get(name));
        amount.map(|amount| amount.0.as_str()).with_context(|| {
            format!("the scheduler booked no {name}; turn on its feature gate DRAConsumableCapacity")
        })
    };
    // The number of seats tells the mode. A time-sliced claim takes 1, and an sm-sharing claim takes 1000, which may
    // also be written as 1k.
    let mode = if amount(SEATS)? == "1" { ComputeMode::TimeSlicing } else { ComputeMode::SmSharing };
    match (class_of(object, &result.request), mode) {
        (Some(dra::SM_SHARING_CLASS), ComputeMode::TimeSlicing) => anyhow::bail!(
            "an sm-sharing request must keep time-sliced claims off its GPU; add {SEATS}: {SEATS_OF_AN_EMPTY_GPU} to its capacity.requests"
        ),
        (Some(dra::TIME_SLICING_CLASS), ComputeMode::SmSharing) => anyhow::bail!(
            "it has the {SEATS} of sm-sharing; remove them, or use the class {}",
            dra::SM_SHARING_CLASS
        ),
        _ => {}
    }
    // The kubelet knows a request by its own name, without that of the alternative that was chosen.
    let request = result.request.split('/').next().unwrap_or_default();
    let booking = Booking {
        id: RequestId { claim_uid: object.uid().unwrap_or_default(), request: request.into() },
        claim_name: object.name_any(),
        gpu: GpuUuid::of_device(&result.device).with_context(|| {
            format!("{} is not a GPU; use one of Aliquot's device classes", result.device)
        })?,
        memory: amount(MEMORY)?.parse()?,
        compute_percent: amount(COMPUTE)?.parse().context("write compute as a whole number of percent")?,
    };
    Ok((mode, booking))
}

fn class_of<'a>(object: &'a ResourceClaim, request: &str) -> Option<&'a str> {
    let (name, alternative) = request.split_once('/').unwrap_or((request, ""));
    let request =
        object.spec.devices.as_ref()?.requests.as_ref()?.iter().find(|request| request.name == name)?;
    let chosen = request.first_available.iter().flatten().find(|chosen| chosen.name == alternative);
    chosen
        .map(|chosen| &*chosen.device_class_name)
        .or(request.exactly.as_ref().map(|exactly| &*exactly.device_class_name))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn read_with(class: &str, change: impl FnOnce(&mut Value)) -> anyhow::Result<Claim> {
        let mut results = json!([{
            "request": "gpu/small", "driver": DRIVER, "pool": "node", "device": GpuUuid::from_number(1).device_name(),
            "consumedCapacity": { "memory": "8Gi", "compute": "25", "seats": "1k" },
        }, { "request": "nic", "driver": "another", "pool": "any", "device": "eth1" }]);
        change(&mut results);
        let request =
            json!({ "name": "gpu", "firstAvailable": [{ "name": "small", "deviceClassName": class }] });
        let claim = json!({
            "spec": { "devices": { "requests": [request] } },
            "status": { "allocation": { "devices": { "results": results } } },
        });
        read(&serde_json::from_value(claim)?, "node", "kind")
    }

    #[test]
    fn a_claim_books_what_it_consumed_of_our_devices() {
        for class in [dra::SM_SHARING_CLASS, "an-administrators-own"] {
            let Claim { mode, bookings, .. } = read_with(class, |_| {}).unwrap();
            let [Booking { id, gpu, memory, compute_percent, .. }] = &bookings[..] else {
                panic!("{bookings:?}")
            };
            assert_eq!(
                (mode, &*id.request, memory.0, *compute_percent),
                (ComputeMode::SmSharing, "gpu", 8192, 25)
            );
            assert_eq!(*gpu, GpuUuid::from_number(1));
        }
    }

    #[test]
    fn an_allocation_that_cannot_be_held_to_is_refused_with_the_fix() {
        let changes: [(fn(&mut Value), _); 6] = [
            (|results| results[0]["consumedCapacity"]["seats"] = "1".into(), "add seats: 1000"),
            (|results| results[0]["consumedCapacity"] = Value::Null, "DRAConsumableCapacity"),
            (|results| results[0]["adminAccess"] = true.into(), "remove it"),
            (|results| results[0]["device"] = "placeholder-0".into(), "one of Aliquot's device classes"),
            (|results| results[0]["pool"] = "elsewhere".into(), "allocated on elsewhere"),
            (|results| results[1] = results[0].clone(), "distinctAttribute"),
        ];
        for (change, fix) in changes {
            assert!(
                format!("{:#}", read_with(dra::SM_SHARING_CLASS, change).unwrap_err()).contains(fix),
                "{fix}"
            );
        }
        assert!(
            format!("{:#}", read_with(dra::TIME_SLICING_CLASS, |_| {}).unwrap_err())
                .contains("use the class")
        );
    }
}
