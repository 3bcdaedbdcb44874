//! A quick check of string views that passes the usual ones. Arrow's own, which takes any text, is
//! ten times slower.

use arrow_buffer::Buffer;
use arrow_data::MAX_INLINE_VIEW_LEN;

use crate::memory::prefetch;

/// So many views are looked at twice, while they are in the cache.
const BLOCK: usize = 1024;

/// Whether all views are valid ASCII strings, inline or in `texts`.
pub(super) fn are_plain(views: &[u128], texts: &[Buffer]) -> bool {
    let texts: Vec<&[u8]> = texts.iter().map(Buffer::as_slice).collect();
    texts.iter().all(|text| text.is_ascii())
        && views.chunks(BLOCK).all(|views| {
            let (inline_are_valid, some_are_long) = check_inline(views);
            inline_are_valid && (!some_are_long || long_are_valid(views, &texts))
        })
}

/// An inline view must have zeros for its padding, and for each byte's top bit.
#[multiversion::multiversion(targets("x86_64+avx512f+avx512vl+avx512dq", "x86_64+avx2"))]
fn check_inline(views: &[u128]) -> (bool, bool) {
    const TOP_BITS: u64 = u64::from_ne_bytes([0x80; 8]);
    let from_byte = |byte: u64| if byte < 8 { u64::MAX << (8 * byte) } else { 0 };
    let (mut stray, mut long) = (0, 0);
    for views in views.chunks(64) {
        // A chunk has usually left the cache by the time that it is read.
        views.iter().step_by(4).for_each(|line| prefetch(line, 4096));
        for &view in views {
            let (low, high) = (view as u64, (view >> 64) as u64);
            let len = u64::from(low as u32);
            let is_long = u64::from(len > u64::from(MAX_INLINE_VIEW_LEN));
            let bits = low & (TOP_BITS | from_byte(4 + len))
                | high & (TOP_BITS | from_byte(len.saturating_sub(4)));
            stray |= bits & is_long.wrapping_sub(1);
            long |= is_long;
        }
    }
    (stray == 0, long != 0)
}

/// There is no branch on a view, since short and long ones mix.
fn long_are_valid(views: &[u128], texts: &[&[u8]]) -> bool {
    let is_valid = |view: u128, text: &[u8], in_range: bool| {
        let (len, prefix, offset) = (view as u32, (view >> 32) as u32, (view >> 96) as usize);
        let found = text[offset.min(text.len().saturating_sub(4))..].first_chunk();
        let lies_there = (offset + len as usize <= text.len())
            & (found.map(|found| u32::from_le_bytes(*found)) == Some(prefix));
        (len <= MAX_INLINE_VIEW_LEN) | (in_range & lies_there)
    };
    let buffer = |view: u128| (view >> 64) as u32 as usize;
    match texts {
        [] => false,
        [text] => {
            views.iter().fold(true, |all, &view| all & is_valid(view, text, buffer(view) == 0))
        }
        _ => views.iter().fold(true, |all, &view| {
            all & is_valid(
                view,
                texts[buffer(view).min(texts.len() - 1)],
                buffer(view) < texts.len(),
            )
        }),
    }
}

#[cfg(test)]
mod tests {
    use arrow_array::StringViewArray;
    use arrow_array::builder::StringViewBuilder;

    use super::*;

    #[test]
    fn it_passes_ascii_and_nothing_that_arrow_refuses() {
        for block_size in [32, 1 << 12] {
            let mut builder = StringViewBuilder::new().with_fixed_block_size(block_size);
            (0..20).for_each(|len| builder.append_value(&"abcdefghijklmnopqrst"[..len]));
            let (views, texts, _) = builder.finish().into_parts();
            assert!(are_plain(&views, &texts));
            for (index, bit) in (0..views.len()).flat_map(|i| (0..128).map(move |bit| (i, bit))) {
                let mut damaged = views.to_vec();
                damaged[index] ^= 1 << bit;
                let passes = are_plain(&damaged, &texts);
                let arrow = StringViewArray::try_new(damaged.into(), texts.to_vec(), None);
                assert_eq!(passes, arrow.is_ok(), "view {index}, bit {bit}");
            }
        }
    }
}
