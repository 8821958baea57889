//! A fuzz test with calls of any size and content.
//!
//! The guard runs in a tenant's process, so it must never crash or write outside a buffer. Whether it held the limit
//! is judged by what the fake driver handed out, and not by the guard's own ledger.

use proptest::{collection::vec, prelude::*, sample::select};

use super::{Container, MIB, argument, fake_driver::FakeDriver, intercept, put, put_pointer, word};

const LIMIT: u64 = 8 * MIB;
const CLIENT: u32 = 0;
const DEVICE: u32 = 1;

const NUMBERS: [u8; 7] = [0x27, 0x29, 0x2A, 0x2B, 0x34, 0x35, 0x4A];
const LENGTHS: [usize; 9] = [0, 12, 16, 24, 28, 32, 48, 56, 184];
/// Handles, functions, classes and commands that the guard looks for.
const KEYWORDS: [u32; 17] = [
    1,
    2,
    3,
    5,
    6,
    14,
    0x40,
    0x80,
    0x2080,
    0x900E,
    0xA06C,
    0x2080_1303,
    0xA06C_0103,
    0x3D05,
    0x3D06,
    0x3D0B,
    0x3D0C,
];

#[derive(Clone, Debug)]
struct RandomCall {
    number: u8,
    length: usize,
    argument: Vec<u8>,
    params: Vec<u8>,
    params_size: u32,
}

/// Random bytes almost never amount to a valid call, so one of these follows each random call.
#[derive(Clone, Debug)]
enum ValidCall {
    Allocate { handle: u32, bytes: u64 },
    Duplicate { source: u32, handle: u32 },
    Free { handle: u32 },
    ConnectToMps,
}

fn random_bytes(words: usize) -> impl Strategy<Value = Vec<u8>> {
    let word = prop_oneof![3 => 0..2_u32, 3 => select(&KEYWORDS[..]), 1 => any::<u32>()];
    vec(word, words).prop_map(|words| words.iter().flat_map(|word| word.to_le_bytes()).collect())
}

fn random_call() -> impl Strategy<Value = RandomCall> {
    (select(&NUMBERS[..]), select(&LENGTHS[..]), random_bytes(46), random_bytes(32), 0..2200_u32).prop_map(
        |(number, length, argument, params, params_size)| RandomCall {
            number,
            length,
            argument,
            params,
            params_size,
        },
    )
}

fn valid_call() -> impl Strategy<Value = ValidCall> {
    let handle = || 2..7_u32;
    prop_oneof![
        5 => (handle(), 1..6 * MIB).prop_map(|(handle, bytes)| ValidCall::Allocate { handle, bytes }),
        3 => (handle(), handle()).prop_map(|(source, handle)| ValidCall::Duplicate { source, handle }),
        3 => handle().prop_map(|handle| ValidCall::Free { handle }),
        1 => Just(ValidCall::ConnectToMps),
    ]
}

proptest! {
    #[test]
    fn no_sequence_of_calls_gets_more_than_the_limit_or_writes_outside_a_buffer(
        calls in vec((random_call(), valid_call()), 1..24),
    ) {
        let (container, driver) = (Container::new(MIB, LIMIT), FakeDriver::new(1 << 40));
        let (mut guard, device) = (container.process(), container.open_device());
        let answer = |number, argument: &mut [u8]| driver.answer(number, argument);
        for (client, handle) in [(CLIENT, DEVICE), (1, 0)] {
            driver.create(&mut guard, &device, [client, client, handle, 0x80], &mut [0; 128]);
        }
        driver.allocate(&mut guard, &device, [CLIENT, DEVICE, 2], 4 * MIB);
        prop_assert_eq!(driver.handed_out(0), 4 * MIB, "an allocation within the limit was refused");

        for (mut random, valid) in calls {
            // The real driver also needs a valid pointer, and the true size behind it.
            random.params.resize(4096, 0xEE);
            if [0x2A, 0x2B].contains(&random.number) {
                put_pointer(&mut random.argument, 16, &mut random.params);
                put(&mut random.argument, 24, &random.params_size.to_le_bytes());
            }
            let stated = if random.number == 0x2A { word(&random.argument, 24) as usize } else { 128 };
            let beyond = |call: &RandomCall| [call.argument[call.length..].to_vec(), call.params[stated..].to_vec()];
            let before = beyond(&random);
            intercept(&mut guard, &device, random.number, &mut random.argument[..random.length], &answer);
            prop_assert_eq!(beyond(&random), before);
            prop_assert!(driver.handed_out(0) <= LIMIT && driver.handed_out(1) <= LIMIT);

            match valid {
                ValidCall::Allocate { handle, bytes } => {
                    driver.allocate(&mut guard, &device, [CLIENT, DEVICE, handle], bytes);
                }
                ValidCall::Duplicate { source, handle } => {
                    let mut call = argument(28, &[CLIENT, DEVICE, handle, CLIENT, source]);
                    intercept(&mut guard, &device, 0x34, &mut call, &answer);
                }
                ValidCall::Free { handle } => {
                    intercept(&mut guard, &device, 0x29, &mut argument(16, &[CLIENT, DEVICE, handle]), &answer);
                }
                ValidCall::ConnectToMps => {
                    driver.create(&mut guard, &device, [CLIENT, CLIENT, 100, 0x900E], &mut [0; 128]);
                }
            }
            prop_assert!(driver.handed_out(0) <= LIMIT, "the driver handed out {} bytes", driver.handed_out(0));
        }
    }
}
