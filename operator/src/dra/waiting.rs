//! Says which figure of a claim does not fit. The scheduler says only that it cannot allocate all claims.

use aliquot_crds::{
    ComputeMode, GpuNode, Mebibytes,
    dra::{MOST_SM_SHARING_CLAIMS, Shape},
    gpu_node::{Gpu, Offer},
};

use crate::pod::{PodClaim, PodOutline};

/// Why the pod's claims cannot be allocated. `None` if it has none of ours, or if each would fit on some node.
pub(crate) fn explain<'a>(pod: &PodOutline, nodes: impl Iterator<Item = &'a GpuNode>) -> Option<String> {
    let nodes: Vec<_> = nodes.filter_map(|node| Some(&node.status.as_ref()?.gpus[..])).collect();
    pod.spec.resource_claims.iter().filter_map(PodClaim::shape).find_map(|shape| obstacle(shape, &nodes))
}

fn obstacle(shape: Shape, nodes: &[&[Gpu]]) -> Option<String> {
    let Shape { memory, mode, compute_percent, gpus } = shape;
    // The largest value of `figure` that one node can offer on each of `gpus` GPUs. `figure` returns `None` for a GPU
    // that cannot be used.
    let largest = |figure: &dyn Fn(&Gpu, Offer) -> Option<u64>| {
        let on_node = |node: &&[Gpu]| {
            let mut figures: Vec<_> = node.iter().filter_map(|gpu| figure(gpu, gpu.offer?)).collect();
            figures.sort_unstable();
            figures.into_iter().nth_back(gpus as usize - 1)
        };
        nodes.iter().filter_map(on_node).max()
    };
    let has_memory = |gpu: &Gpu| gpu.unbooked() >= memory;
    let free_memory = largest(&|gpu, offer| accepts(offer, mode).then_some(gpu.unbooked().0));
    let free_compute = largest(&|gpu, offer| {
        (accepts(offer, mode) && has_memory(gpu))
            .then_some(100_u32.saturating_sub(offer.compute_percent).into())
    });
    let on_each = if gpus > 1 { format!(" on each of {gpus} GPUs") } else { String::new() };
    let too_large = format!(
        "it requests {memory}{on_each}, and the largest free fraction for {mode} is {}",
        Mebibytes(free_memory.unwrap_or(0))
    );
    Some(match free_compute {
        Some(free) if free >= compute_percent.into() => return None,
        Some(free) => format!(
            "it asks for {compute_percent}% of the compute{on_each}, and the largest free share beside {memory} is \
             {free}%; wait for a pod to end, or create it again with a lower share"
        ),
        None if nodes.iter().flat_map(|gpus| *gpus).all(|gpu| gpu.offer.is_none()) => {
            "no node offers its GPUs to the stock scheduler; an administrator can see why with `kubectl aliquot doctor`".into()
        }
        None if largest(&|_, _| Some(0)).is_none() => {
            format!("it asks for {gpus} GPUs, and no node offers that many; lower gpu-fraction-num-devices")
        }
        None if mode == ComputeMode::SmSharing && largest(&|_, offer| offer.supports_sm_sharing.then_some(0)).is_none() => {
            "it asks for sm-sharing, and no node that offers its GPUs can run MPS; create it again for time-slicing".into()
        }
        None if largest(&|gpu, offer| (has_memory(gpu) && offer.mode != Some(mode)).then_some(0)).is_some() => format!(
            "{too_large}, as each GPU with room is in the other mode; wait until a GPU is empty, or create it again in that mode"
        ),
        None => format!("{too_large}; wait for a pod to end, or create it again with a lower request"),
    })
}

fn accepts(offer: Offer, mode: ComputeMode) -> bool {
    let has_seat = mode != ComputeMode::SmSharing
        || (offer.supports_sm_sharing && offer.claims < MOST_SM_SHARING_CLAIMS);
    has_seat && offer.mode.is_none_or(|own| own == mode)
}

#[cfg(test)]
mod tests {
    use aliquot_crds::GpuUuid;

    use super::*;

    fn gpu(free_gibibytes: u64, mode: ComputeMode, compute_percent: u32) -> Gpu {
        let (size, booked) = (Mebibytes(80 << 10), Mebibytes((80 - free_gibibytes) << 10));
        Gpu {
            uuid: GpuUuid::from_number(1),
            index: 0,
            model: String::new(),
            memory: size,
            allocatable: size,
            booked: Mebibytes(0),
            mps_server_memory: None,
            problem: None,
            sickness: None,
            cordon: None,
            offer: Some(Offer {
                claims: 1,
                booked,
                compute_percent,
                mode: Some(mode),
                supports_sm_sharing: true,
            }),
        }
    }

    #[test]
    fn the_figure_that_does_not_fit_is_named_with_the_most_that_would() {
        use ComputeMode::{SmSharing, TimeSlicing};
        let one = [gpu(10, TimeSlicing, 0), gpu(4, TimeSlicing, 0)];
        let other = [gpu(6, TimeSlicing, 0), gpu(50, SmSharing, 80)];
        for (template, expected) in [
            ("10gi-time-slicing", ""),
            ("50gi-sm-sharing-20percent", ""),
            (
                "60gi-time-slicing",
                "requests 60Gi, and the largest free fraction for time-slicing is 10Gi; wait",
            ),
            ("11gi-time-slicing", "is 10Gi, as each GPU with room is in the other mode"),
            (
                "7gi-time-slicing-2gpus",
                "7Gi on each of 2 GPUs, and the largest free fraction for time-slicing is 4Gi",
            ),
            ("1gi-time-slicing-3gpus", "no node offers that many"),
            ("1gi-sm-sharing-21percent", "the largest free share beside 1Gi is 20%"),
        ] {
            let said = obstacle(Shape::of_template(&format!("aliquot-{template}")).unwrap(), &[&one, &other])
                .unwrap_or_default();
            assert!(said.contains(expected) && said.is_empty() == expected.is_empty(), "{template}: {said}");
        }
        let withheld = [Gpu { offer: None, ..gpu(80, TimeSlicing, 0) }];
        let said = obstacle(Shape::of_template("aliquot-1gi-time-slicing").unwrap(), &[&withheld]).unwrap();
        assert!(said.starts_with("no node offers its GPUs"), "{said}");
    }
}
