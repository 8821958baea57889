//! Calls of any size and content. The guard runs in a tenant's process, and must not be what crashes it.

use proptest::{collection::vec, prelude::*, sample::select};

use super::{Container, MIB, intercept, put, put_pointer, word};

const NUMBERS: [u8; 7] = [0x27, 0x29, 0x2A, 0x2B, 0x34, 0x35, 0x4A];
const LENGTHS: [usize; 9] = [0, 12, 16, 24, 28, 32, 48, 56, 184];
/// Handles, functions, classes and commands that the guard looks for.
const TELLING: [u32; 17] = [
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

fn any_bytes(words: usize) -> impl Strategy<Value = Vec<u8>> {
    let word = prop_oneof![3 => 0..2_u32, 3 => select(&TELLING[..]), 1 => any::<u32>()];
    vec(word, words).prop_map(|words| words.iter().flat_map(|word| word.to_le_bytes()).collect())
}

proptest! {
    #[test]
    fn no_run_of_calls_takes_the_charge_past_the_limit_or_writes_outside_a_buffer(
        calls in vec((select(&NUMBERS[..]), select(&LENGTHS[..]), any_bytes(46), any_bytes(32), 0..2200_u32), 1..12),
        honest_bytes in 1..6 * MIB,
    ) {
        let container = Container::new(MIB, 8 * MIB);
        let (mut guard, device) = (container.process(), container.open_device());
        for handle in [0, 1] {
            let mut alloc_device = [0; 32];
            put(&mut alloc_device, 0, &[handle, 0, 0, 0, 0, 0, 0, 0, 1 - handle, 0, 0, 0, 0x80]);
            intercept(&mut guard, &device, 0x2B, &mut alloc_device, &|_, _| {});
        }
        for (handle, (number, length, mut argument, mut params, params_size)) in (100..).zip(calls) {
            // What a program must get right for the driver too: a pointer, and the size behind it.
            params.resize(4096, 0xEE);
            if [0x2A, 0x2B].contains(&number) {
                put_pointer(&mut argument, 16, &mut params);
                put(&mut argument, 24, &params_size.to_le_bytes());
            }
            let stated = if number == 0x2A { word(&argument, 24) as usize } else { 128 };
            let beyond = (argument[length..].to_vec(), params[stated..].to_vec());
            intercept(&mut guard, &device, number, &mut argument[..length], &|_, _| {});
            prop_assert_eq!((&argument[length..], &params[stated..]), (&beyond.0[..], &beyond.1[..]));

            // Noise almost never amounts to an allocation, so a well-formed one presses on the limit.
            let (mut allocation, mut size) = ([0; 32], [0; 128]);
            put(&mut allocation, 0, &[0, 0, 0, 0, 1, 0, 0, 0, handle, 0, 0, 0, 0x40]);
            put(&mut size, 64, &honest_bytes.to_le_bytes());
            put_pointer(&mut allocation, 16, &mut size);
            intercept(&mut guard, &device, 0x2B, &mut allocation, &|_, _| {});
            prop_assert!(container.used(0) <= 8 * MIB);
        }
    }
}
