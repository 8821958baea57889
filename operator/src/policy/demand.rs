//! What a pod or a claim asks for, in whatever way, and what that costs its namespace.

use aliquot_crds::{
    Annotations, ComputeClass, ComputeMode, Mebibytes, Share,
    annotations::{
        COMPUTE_CLASS_PREFIX, COMPUTE_LIMIT_PREFIX, GPU_COUNT, KAI_LIMIT_KEYS, LIMIT, MODE, PORTION, REQUEST,
        SHARE_PREFIX, portion_limit_key,
    },
    dra::{self, COMPUTE, DRIVER, EXTENDED_RESOURCE, MEMORY, Shape},
    policy::Charge,
};
use k8s_openapi::api::resource::v1::{CapacityRequirements, DeviceRequest, ResourceClaimSpec};
use kube::ResourceExt;

use crate::pod::{Container, Phase, PodClaim, PodOutline};

#[derive(Clone, Debug, Default)]
pub(crate) struct Demand {
    pub(crate) fractions: Vec<Asked>,
    /// The claims that admission gave the pod, by their names in it. The pod pays for these.
    pub(crate) claims: Vec<(String, Shape)>,
}

/// One container of a pod, or one request of a claim. The sizes are for each GPU.
#[derive(Clone, Debug)]
pub(crate) struct Asked {
    /// For example `container main`.
    pub(crate) subject: String,
    pub(crate) request: Size,
    pub(crate) limit: Size,
    pub(crate) gpus: u32,
    pub(crate) mode: ComputeMode,
    pub(crate) share: Option<Share>,
    compute_limit: Option<Share>,
    pub(crate) class: ComputeClass,
    phase: Phase,
    /// The container uses a claim that its user wrote. Its request is charged to that claim, not to the pod.
    pub(crate) has_own_claim: bool,
}

/// A pod may give a size and a portion of a GPU at once. The larger counts.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Size {
    exact: Mebibytes,
    hundredths: u64,
}

impl Size {
    const WHOLE_GPU: Self = Self { exact: Mebibytes(0), hundredths: 100 };

    pub(crate) fn on(self, gpu: Mebibytes) -> Mebibytes {
        self.exact.max(Mebibytes(gpu.0.saturating_mul(self.hundredths).div_ceil(100)))
    }

    pub(crate) fn is_portion(self) -> bool {
        self.hundredths > 0
    }

    /// Whether it is no smaller than the other on any GPU.
    pub(crate) fn covers(self, other: Self) -> bool {
        self == Self::WHOLE_GPU || self.max(other) == self
    }

    fn exact(size: Option<Mebibytes>) -> Self {
        Self { exact: size.unwrap_or_default(), hundredths: 0 }
    }

    /// Rounds a portion up to a hundredth, as KAI does. A value that cannot be parsed counts as a whole GPU, because
    /// KAI may still accept it.
    fn portion(text: Option<&String>) -> Self {
        let Some(text) = text else { return Self::default() };
        let Some(portion) = text.trim().parse().ok().filter(|portion| (0.0..1.0).contains(portion)) else {
            return Self::WHOLE_GPU;
        };
        let hundredths = (1..100_u8).find(|&hundredths| f64::from(hundredths) / 100.0 >= portion);
        Self { exact: Mebibytes(0), hundredths: hundredths.map_or(100, u64::from) }
    }

    fn max(self, other: Self) -> Self {
        Self { exact: self.exact.max(other.exact), hundredths: self.hundredths.max(other.hundredths) }
    }
}

impl Demand {
    pub(crate) fn of_pod(pod: &PodOutline, prefix: &str) -> Self {
        let mut demand = Self::default();
        let fractional: Vec<_> = pod.fractional_containers(prefix).filter(|_| !pod.has_ended()).collect();
        for container in &fractional {
            demand.fractions.push(Asked::by_annotations(pod, prefix, container));
            for claim in pod.claims_of(container).filter(|claim| claim.is_from_admission()) {
                if demand.claim(&claim.name).is_none() {
                    demand.claims.extend(claim.shape().map(|shape| (claim.name.clone(), shape)));
                }
            }
        }
        // A container with no annotations that joins such a claim may use all of it.
        for container in pod.containers().filter(|other| fractional.iter().all(|own| own.name != other.name))
        {
            if let Some(shape) = pod.claims_of(container).find_map(|claim| demand.claim(&claim.name)) {
                let size = Size::exact(Some(shape.memory));
                let asked =
                    Asked::by_claim(subject(container), size, shape.gpus, shape.mode, shape.compute_percent);
                demand.fractions.push(Asked { phase: pod.phase_of(container), ..asked });
            }
        }
        demand.fractions.shrink_to_fit();
        demand.claims.shrink_to_fit();
        demand
    }

    pub(crate) fn of_claim(spec: &ResourceClaimSpec) -> Self {
        let requests = spec.devices.iter().flat_map(|devices| devices.requests.iter().flatten());
        let in_each_mode = |request| {
            [ComputeMode::TimeSlicing, ComputeMode::SmSharing].map(|mode| Asked::by_request(request, mode))
        };
        let mut fractions: Vec<_> = requests.flat_map(in_each_mode).flatten().collect();
        fractions.shrink_to_fit();
        Self { fractions, claims: vec![] }
    }

    pub(crate) fn claim(&self, name: &str) -> Option<Shape> {
        self.claims.iter().find(|(own, _)| own == name).map(|&(_, shape)| shape)
    }

    pub(crate) fn of(&self, subject: &str) -> Option<&Asked> {
        self.fractions.iter().find(|asked| asked.subject == subject)
    }

    /// Whether an edit from `before` to this raises nothing, whatever a policy may say.
    pub(crate) fn is_at_most(&self, before: &Self) -> bool {
        self.fractions.iter().all(|asked| {
            before.of(&asked.subject).is_some_and(|before| {
                let keeps_share = asked
                    .share
                    .zip(before.share)
                    .map_or(asked.share == before.share, |(new, old)| new <= old);
                before.request.covers(asked.request)
                    && before.limit.covers(asked.limit)
                    && (asked.mode, asked.gpus, asked.class) == (before.mode, before.gpus, before.class)
                    && asked.most_compute() <= before.most_compute()
                    && keeps_share
            })
        })
    }

    pub(crate) fn has_portion(&self) -> bool {
        self.fractions.iter().any(|asked| asked.limit.is_portion())
    }

    fn gpus(&self) -> u32 {
        self.fractions.iter().map(|asked| asked.gpus).fold(0, u32::saturating_add)
    }

    /// Whether this claim books no more than `shape`. The template's name is no proof of that, because anyone can
    /// create a template with that name.
    pub(crate) fn is_within(&self, shape: Shape) -> bool {
        let is_within = |asked: &Asked| {
            let compute_percent = asked.share.map_or(0, Share::percent);
            !asked.request.is_portion()
                && asked.request.exact <= shape.memory
                && asked.mode == shape.mode
                && compute_percent <= shape.compute_percent
        };
        self.gpus() <= shape.gpus && self.fractions.iter().all(is_within)
    }

    pub(crate) fn charge(&self, largest_gpu: Mebibytes) -> Charge {
        let peak = |size: fn(&Asked) -> Size| {
            Mebibytes(Phase::peak(&self.fractions.iter().map(|asked| {
                let paid = if asked.has_own_claim { asked.request.on(largest_gpu) } else { Mebibytes(0) };
                let unpaid = size(asked).on(largest_gpu).saturating_sub(paid);
                (asked.phase, unpaid.0.saturating_mul(asked.gpus.into()))
            })))
        };
        // A claim keeps what it has booked, also after its container's request is lowered.
        let booked =
            self.claims.iter().map(|(_, shape)| Mebibytes(shape.memory.0.saturating_mul(shape.gpus.into())));
        let request = peak(|asked| asked.request).max(booked.sum());
        Charge { request, limit: peak(|asked| asked.limit).max(request) }
    }
}

impl Asked {
    pub(crate) fn has_size(&self) -> bool {
        self.limit != Size::default()
    }

    /// The most of a GPU's compute that it can get. A share of SMs is a limit too.
    pub(crate) fn most_compute(&self) -> Share {
        let partition = self.share.filter(|_| self.mode == ComputeMode::SmSharing);
        self.compute_limit.into_iter().chain(partition).min().unwrap_or_else(|| Share::of(1, 1))
    }

    fn by_annotations(pod: &PodOutline, prefix: &str, container: &Container) -> Self {
        let (all, name) = (pod.annotations(), &container.name);
        let annotations = Annotations::new(prefix, all);
        let mut request = Size::exact(annotations.size(name, REQUEST));
        let mut limit =
            Size::exact(annotations.size(name, LIMIT)).max(Size::portion(all.get(&portion_limit_key(name))));
        let first = pod.spec.containers.first();
        if first.and_then(|first| annotations.kai_container(&first.name)) == Some(name) {
            let memory = all.get("gpu-memory").and_then(|size| size.trim().parse().ok().map(Mebibytes));
            request = request.max(Size::exact(memory)).max(Size::portion(all.get(PORTION)));
            let [portion, memory] = KAI_LIMIT_KEYS.map(|key| all.get(key));
            limit =
                limit.max(Size::portion(portion)).max(Size::exact(memory.and_then(|size| size.parse().ok())));
        }
        let request = if request == Size::default() { limit } else { request };

        let number = |text: Option<&String>| text?.trim().parse::<u32>().ok();
        let assigned = annotations.salvage_fraction(name).0.and_then(|own| own.gpus.len().try_into().ok());
        let counts =
            [number(all.get(GPU_COUNT)), number(container.resources.limits.get(EXTENDED_RESOURCE)), assigned];
        let claimed = pod.claims_of(container).filter_map(PodClaim::shape).map(|shape| shape.gpus);
        Self {
            subject: subject(container),
            request,
            limit: limit.max(request),
            gpus: counts.into_iter().flatten().chain(claimed).fold(1, u32::max),
            mode: all
                .get(&annotations.key(name, MODE))
                .and_then(|mode| mode.parse().ok())
                .unwrap_or_default(),
            share: own_value(pod, SHARE_PREFIX, name),
            compute_limit: own_value(pod, COMPUTE_LIMIT_PREFIX, name),
            class: own_value(pod, COMPUTE_CLASS_PREFIX, name).unwrap_or_default(),
            phase: pod.phase_of(container),
            has_own_claim: has_own_claim(pod, container),
        }
    }

    /// The most that any of the request's alternatives in this mode could get.
    fn by_request(request: &DeviceRequest, mode: ComputeMode) -> Option<Self> {
        let exact = request
            .exactly
            .iter()
            .map(|one| (&one.device_class_name, &one.capacity, &one.allocation_mode, one.count));
        let alternatives = request.first_available.iter().flatten();
        let alternatives =
            alternatives.map(|one| (&one.device_class_name, &one.capacity, &one.allocation_mode, one.count));
        let ours = exact.chain(alternatives).filter(|(class, ..)| *class == dra::class_of(mode));
        let figures = ours.map(|(_, capacity, allocation, count)| {
            let memory = amount(capacity.as_ref(), MEMORY).and_then(|size| size.parse().ok());
            let compute =
                amount(capacity.as_ref(), COMPUTE).map_or(0, |percent| percent.parse().unwrap_or(100));
            let count = count.unwrap_or(1).try_into().unwrap_or(u32::MAX);
            let gpus = if allocation.as_deref() == Some("All") { Shape::MOST_GPUS } else { count };
            (memory.map_or(Size::WHOLE_GPU, |size| Size::exact(Some(size))), gpus, compute)
        });
        let (size, gpus, compute) = figures.reduce(|a, b| (a.0.max(b.0), a.1.max(b.1), a.2.max(b.2)))?;
        Some(Self::by_claim(format!("request {}", request.name), size, gpus, mode, compute))
    }

    /// What a container with no annotations gets from a claim.
    fn by_claim(subject: String, size: Size, gpus: u32, mode: ComputeMode, compute_percent: u32) -> Self {
        let share = (compute_percent > 0).then(|| Share::of(compute_percent.into(), 100));
        Self {
            subject,
            request: size,
            limit: size,
            gpus,
            mode,
            share,
            compute_limit: None,
            class: ComputeClass::Normal,
            phase: Phase::Main,
            has_own_claim: false,
        }
    }
}

/// The valid value of one of the keys that end in the container's name.
pub(super) fn own_value<T: std::str::FromStr>(pod: &PodOutline, prefix: &str, container: &str) -> Option<T> {
    pod.annotations().get(&format!("{prefix}{container}"))?.parse().ok()
}

pub(crate) fn subject(container: &Container) -> String {
    format!("container {}", container.name)
}

pub(crate) fn has_own_claim(pod: &PodOutline, container: &Container) -> bool {
    let mut claims = pod.claims_of(container).peekable();
    pod.is_for_stock_scheduler() && claims.peek().is_some() && !claims.any(PodClaim::is_from_admission)
}

/// The amount requested of a capacity, whose name may have the driver's name as a prefix. If the request has both
/// forms, this returns `None`.
fn amount<'a>(capacity: Option<&'a CapacityRequirements>, name: &str) -> Option<&'a str> {
    let amounts = capacity?.requests.as_ref()?;
    amounts.get(name).xor(amounts.get(&format!("{DRIVER}/{name}"))).map(|amount| amount.0.as_str())
}
