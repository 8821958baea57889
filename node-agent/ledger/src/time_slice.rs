//! Converts a container's compute share into the length of its contexts' time slices.

/// The slice that libcuda asks for, in microseconds. A container with no compute share keeps it.
pub const DEFAULT_SLICE: u64 = 2048;
/// The kernel driver's own default, which Vulkan and OpenGL keep.
pub const DEFAULT_GRAPHICS_SLICE: u64 = 1024;
/// The microseconds of each slice that go to the context switch, as measured on an H200. For other GPUs it is an
/// estimate.
pub const SWITCH: u64 = 88;
/// In microseconds. On an H200, a shorter slice gets almost no work done.
pub const SHORTEST_SLICE: u64 = 200;
/// The microseconds of useful work that a share of 100% gets each time the GPU goes round all contexts. It is chosen
/// so that a share of 50% gets the default slice.
const ROUND: u64 = 2 * (DEFAULT_SLICE - SWITCH);
/// The share that the shortest slice amounts to, in ten-thousandths.
#[expect(clippy::cast_possible_truncation, reason = "it is under 10,000")]
pub const SMALLEST_TIME_SHARE: u16 = ((SHORTEST_SLICE - SWITCH) * 10_000).div_ceil(ROUND) as u16;

/// Returns the slice, in microseconds, for each of a container's contexts on one GPU.
pub fn time_slice(ten_thousandths: u16, contexts: usize) -> u64 {
    let work = (ROUND.saturating_mul(ten_thousandths.into()) / 10_000).checked_div(contexts as u64);
    work.unwrap_or(0).saturating_add(SWITCH).max(SHORTEST_SLICE)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_work_of_a_round_follows_the_share_however_many_contexts_divide_it() {
        assert_eq!(time_slice(5000, 1), DEFAULT_SLICE);
        for (share, contexts, work) in [(1000, 1, 392), (9000, 1, 3528), (3000, 4, 1176), (9000, 8, 3528)] {
            assert_eq!((time_slice(share, contexts) - SWITCH) * contexts as u64, work);
        }
    }

    #[test]
    fn no_slice_is_shorter_than_the_shortest_that_works() {
        assert_eq!(
            [time_slice(1, 1), time_slice(SMALLEST_TIME_SHARE, 1), time_slice(1000, 50)],
            [SHORTEST_SLICE; 3]
        );
    }
}
