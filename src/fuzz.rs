//! Damaged copies of good inputs, for the tests whose names start with `fuzz`.

/// Seeded mutations of `good`: 3,000 of them, or as many as `FUZZ_CASES` says.
pub(crate) fn mutations(good: &[u8]) -> impl Iterator<Item = Vec<u8>> {
    let cases = std::env::var("FUZZ_CASES").map_or(3000, |cases| cases.parse().unwrap());
    (0..cases).map(|seed| {
        let (mut random, mut bytes) = (fastrand::Rng::with_seed(seed), good.to_vec());
        for _ in 0..random.u8(1..4) {
            let (place, other) = (random.usize(..bytes.len()), random.usize(..bytes.len()));
            match random.u8(..12) {
                0 => bytes.truncate(place + 1),
                1 => bytes.swap(place, other),
                2..=4 => bytes[place] ^= 1 << random.u8(..8),
                5..=6 => bytes[place] = bytes[place].wrapping_add_signed(random.i8(-2..3)),
                // Lengths and offsets are aligned numbers, and break at their extremes.
                _ => {
                    let width = 4 << random.u8(..2);
                    let number = random
                        .choice([0, 1, 13, u64::MAX, 1 << 31, (1 << 39) + 1, other as u64])
                        .unwrap();
                    bytes[place / width * width..]
                        .iter_mut()
                        .zip(&number.to_le_bytes()[..width])
                        .for_each(|(byte, new)| *byte = *new);
                }
            }
        }
        bytes
    })
}
