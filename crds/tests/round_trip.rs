//! Whatever Aliquot writes into a custom resource, it reads back unchanged.
#![cfg(test)]

use aliquot_crds::{
    ComputeClass, ComputeMode, GpuUuid, Mebibytes, Options, QuantityError, Reclaim, Share,
    config::ConfigSpec,
    gpu_fraction::{ContainerFraction, GpuFractionSpec, GpuFractionStatus},
    gpu_node::{
        Backend, ComputeProblem, ComputeReason, Gpu, GpuNodeStatus, Grant, Offer, RefusedContainer, Sickness,
        UnbookedContainer,
    },
    usage::{GpuUsage, NodeUsage},
};
use proptest::{collection::vec, option, prelude::*, sample::select};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::json;

fn read_back<T: Serialize + DeserializeOwned>(value: &T) -> T {
    serde_json::from_str(&serde_json::to_string(value).unwrap()).unwrap()
}

/// Sizes of every magnitude, with the neighbours of each power of two.
fn size() -> impl Strategy<Value = Mebibytes> {
    prop_oneof![
        (any::<u64>(), 0..64_u32).prop_map(|(number, shift)| number >> shift),
        (0..64_u32, -1..=1_i64).prop_map(|(power, offset)| (1_u64 << power).wrapping_add_signed(offset)),
        Just(u64::MAX),
    ]
    .prop_map(Mebibytes)
}

fn uuid() -> impl Strategy<Value = GpuUuid> {
    any::<u128>().prop_map(GpuUuid::from_number)
}

prop_compose! {
    fn gpu()(uuid in uuid(), index: u32, model: String, sizes in [size(), size(), size()], mps_server_memory in option::of(size()), problem: Option<String>) -> Gpu {
        let [memory, allocatable, booked] = sizes;
        let offer = mps_server_memory.map(|booked| Offer { claims: index, booked, ..Offer::default() });
        let sickness = problem.clone().map(|message| Sickness { id: model.clone(), message });
        Gpu { uuid, index, model, memory, allocatable, booked, mps_server_memory, cordon: problem.clone(), problem, sickness, offer }
    }
}

prop_compose! {
    fn grant()(
        name: String,
        gpus in vec(uuid(), 0..3),
        (request, limit) in (size(), size()),
        mode in select(&[ComputeMode::TimeSlicing, ComputeMode::SmSharing][..]),
        texts: [Option<String>; 4],
        share in option::of((0..=10_000_u64).prop_map(|part| Share::of(part, 10_000))),
        sms: Option<u16>,
        compute_class in option::of(select(&[ComputeClass::Normal, ComputeClass::Latency][..])),
        reclaim in option::of(select(&[Reclaim::Evict, Reclaim::Spill][..])),
        reason in select(&[ComputeReason::ShareReduced, ComputeReason::NotExclusive, ComputeReason::OutsideMps][..]),
    ) -> Grant {
        let [unenforced, note, gpu_problem, message] = texts;
        let [namespace, pod, pod_uid, container] = [(); 4].map(|()| name.clone());
        let compute_problem = message.map(|message| ComputeProblem { reason, message });
        Grant {
            namespace, pod, pod_uid, container, gpus, request, limit, mode, unenforced, note, share, sms,
            asked_share: share, compute_problem, claim: gpu_problem.clone(), gpu_problem,
            options: Options { compute_limit: share, compute_class, reclaim },
        }
    }
}

proptest! {
    #[test]
    fn every_size_and_every_sum_reads_back(sizes in vec(size(), 1..5)) {
        let sum: Mebibytes = sizes.iter().copied().sum();
        prop_assert_eq!((read_back(&sizes), read_back(&sum)), (sizes, sum));
    }

    #[test]
    fn every_size_that_the_schema_allows_opens(text in "0|[1-9][0-9]{0,40}[MG]i") {
        prop_assert!(serde_json::from_value::<Mebibytes>(json!(text)).is_ok());
    }

    #[test]
    fn a_size_that_a_user_may_write_can_be_written_into_an_annotation_again(below in 0..4_u64 << 20) {
        let bytes = i64::MAX.unsigned_abs() - below;
        match bytes.to_string().parse::<Mebibytes>() {
            Ok(size) => prop_assert_eq!(size.to_string().parse(), Ok(size)),
            Err(error) => prop_assert!(error == QuantityError::TooLarge && below < 1 << 20),
        }
    }

    #[test]
    fn every_status_reads_back(gpus in vec(gpu(), 0..3), grants in vec(grant(), 0..3), name: Option<String>) {
        let containers: Vec<_> = grants.iter().map(ContainerFraction::granted).collect();
        let spec = GpuFractionSpec { containers: containers.clone() };
        let status = GpuFractionStatus { node: name.clone(), containers, conditions: vec![] };
        prop_assert_eq!((read_back(&spec), read_back(&status)), (spec, status));

        let usage = |Gpu { uuid, index, memory, booked, allocatable, .. }| {
            GpuUsage { uuid, index, memory, booked, used: Some(allocatable), unaccounted: None, is_sick: true, is_cordoned: false }
        };
        let usage = NodeUsage { gpus: gpus.iter().cloned().map(usage).collect(), ..NodeUsage::default() };
        prop_assert_eq!(json!(read_back(&usage)), json!(usage));

        let unbooked = |gpu: &Gpu| {
            let [namespace, pod, container] = [(); 3].map(|()| gpu.model.clone());
            UnbookedContainer { namespace, pod, container, gpu: gpu.uuid.clone() }
        };
        let refused = |gpu: &Gpu| {
            let [namespace, pod, pod_uid, container, message] = [(); 5].map(|()| gpu.model.clone());
            RefusedContainer { namespace, pod, pod_uid, container, message }
        };
        let node = GpuNodeStatus {
            refused_containers: gpus.iter().map(refused).collect(),
            backend: name.as_ref().map(|_| Backend::Guard),
            driver_version: name,
            memory: gpus.iter().map(|gpu| gpu.memory).sum(),
            booked: grants.iter().map(|grant| grant.request).sum(),
            unbooked_containers: gpus.iter().map(unbooked).collect(),
            whole_gpus: gpus.first().map(|gpu| gpu.index),
            gpus,
            grants,
            conditions: vec![],
        };
        prop_assert_eq!(read_back(&node), node);
    }

    #[test]
    fn every_config_reads_back(retries: u32, port: u16, deny: bool, namespaces in vec("[a-z]{1,8}", 0..3)) {
        let agent = json!({
            "maxRetries": retries,
            "readinessPort": port,
            "unbookedContainers": if deny { "Deny" } else { "Report" },
            "unbookedExemptNamespaces": namespaces,
        });
        let spec: ConfigSpec = serde_json::from_value(json!({ "nodeSelector": {}, "fractioningAgent": agent }))?;
        prop_assert_eq!(&spec.fractioning_agent.unbooked_exempt_namespaces, &namespaces);
        prop_assert_eq!(json!(read_back(&spec)), json!(spec));
    }
}

#[test]
fn the_largest_limit_that_was_ever_stored_opens_and_is_now_refused() {
    assert_eq!(serde_json::from_value::<Mebibytes>(json!("8589934592Gi")).unwrap(), Mebibytes(1 << 43));
    assert_eq!(i64::MAX.to_string().parse::<Mebibytes>(), Err(QuantityError::TooLarge));
}
