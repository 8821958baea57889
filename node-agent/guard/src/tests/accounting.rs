//! A property test of the guard's accounting, with valid calls from two processes of one container.
//!
//! The test in `fuzz` would pass if the guard refused too much. Here the fake driver's records decide in both
//! directions: a call must succeed exactly if the memory that is handed out then stays within the limit.

use proptest::{collection::vec, prelude::*};

use super::{
    Container, MIB, argument,
    fake_driver::{FakeDriver, PAGE},
    intercept,
};

const LIMIT: u64 = 12 * MIB;
/// The client handle of each process.
const CLIENTS: [u32; 2] = [1, 2];
const DEVICE: u32 = 10;

#[derive(Clone, Debug)]
enum Step {
    Allocate {
        bytes: u64,
    },
    /// CUDA IPC from the process with this index, which may be the importer itself.
    Import {
        owner: usize,
        source: u32,
    },
    Free,
}

fn handle() -> impl Strategy<Value = u32> {
    20..24_u32
}

fn step() -> impl Strategy<Value = Step> {
    prop_oneof![
        (1..6 * MIB).prop_map(|bytes| Step::Allocate { bytes }),
        (0..2_usize, handle()).prop_map(|(owner, source)| Step::Import { owner, source }),
        Just(Step::Free),
    ]
}

proptest! {
    #[test]
    fn a_valid_call_is_refused_exactly_if_it_would_exceed_the_limit(
        steps in vec((0..2_usize, handle(), step()), 1..40),
    ) {
        let (container, driver) = (Container::new(MIB, LIMIT), FakeDriver::new(1 << 40));
        let answer = |number, argument: &mut [u8]| driver.answer(number, argument);
        let mut guards = CLIENTS.map(|_| container.process());
        let devices = CLIENTS.map(|_| container.open_device());
        for (who, client) in CLIENTS.into_iter().enumerate() {
            driver.create(&mut guards[who], &devices[who], [client, client, DEVICE, 0x80], &mut [0; 128]);
        }

        for (who, handle, step) in steps {
            let client = CLIENTS[who];
            let mut call = |who: usize, number, length, words: &[u32]| {
                intercept(&mut guards[who], &devices[who], number, &mut argument(length, words), &answer);
            };
            // A call that reuses a handle fails, and must leave the charges as they were.
            let is_taken = driver.has_object(client, handle);
            let must_exist = match step {
                Step::Allocate { bytes } => {
                    let fits = driver.handed_out(0) + bytes.next_multiple_of(PAGE) <= LIMIT;
                    driver.allocate(&mut guards[who], &devices[who], [client, DEVICE, handle], bytes);
                    is_taken || fits
                }
                // An import within a container takes no new memory, so it succeeds even at the limit.
                Step::Import { owner, source } => {
                    let source_exists = driver.has_object(CLIENTS[owner], source);
                    call(owner, 0x35, 24, &[CLIENTS[owner], source]);
                    call(who, 0x34, 28, &[client, DEVICE, handle, CLIENTS[owner], source]);
                    is_taken || source_exists
                }
                Step::Free => {
                    call(who, 0x29, 16, &[client, DEVICE, handle]);
                    false
                }
            };
            prop_assert_eq!(driver.has_object(client, handle), must_exist);
        }
    }
}
