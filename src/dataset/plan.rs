//! Dividing the input among ranks and cores.
//!
//! Each reader gets one stretch of the input, in order, so a partition's rows are in input order
//! whatever the rank and core counts are.

use std::ops::Range;

use serde::{Deserialize, Serialize};

/// The unit that a file is stored in: a row group.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Group {
    pub rows: u64,
    /// About how large it is in memory.
    pub bytes: u64,
}

/// Some rows of one group.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Piece {
    pub file: usize,
    pub group: usize,
    pub rows: Range<u64>,
    /// How many rows of the file come before its group.
    pub rows_before_in_file: u64,
    /// How many rows of the whole input come before its group.
    pub rows_before: u64,
    pub bytes_per_row: u64,
}

/// Starting inside a group means decoding up to there, so a cut moves to the group's edge if that
/// changes a share by less than this part.
const SLACK: u128 = 16;

/// Cuts `pieces` into `count` stretches of about equal size.
pub(super) fn divide(pieces: Vec<Piece>, count: usize) -> Vec<Vec<Piece>> {
    let weight = |piece: &Piece| {
        u128::from(piece.rows.end - piece.rows.start) * u128::from(piece.bytes_per_row)
    };
    let total: u128 = pieces.iter().map(weight).sum();
    let slack = total / count as u128 / SLACK;
    let mut shares = vec![Vec::new(); count];
    let (mut share, mut dealt) = (0, 0);
    for mut piece in pieces {
        while !piece.rows.is_empty() {
            let wanted = (total * (share as u128 + 1) / count as u128).saturating_sub(dealt);
            let mut head = piece.clone();
            if wanted == 0 || weight(&piece) > wanted + slack {
                let rows =
                    if wanted <= slack { 0 } else { wanted.div_ceil(piece.bytes_per_row.into()) };
                head.rows.end = head.rows.start + rows as u64;
            }
            dealt += weight(&head);
            piece.rows.start = head.rows.end;
            shares[share].extend((!head.rows.is_empty()).then_some(head));
            share += usize::from(!piece.rows.is_empty());
        }
    }
    shares
}

/// Every group of every file that has rows.
pub(super) fn pieces<'a>(files: impl Iterator<Item = &'a [Group]>) -> Vec<Piece> {
    let (mut pieces, mut rows_before) = (Vec::new(), 0);
    for (file, groups) in files.enumerate() {
        let first_row = rows_before;
        for (group, &Group { rows, bytes }) in
            groups.iter().enumerate().filter(|(_, group)| group.rows > 0)
        {
            let (rows_before_in_file, bytes_per_row) =
                (rows_before - first_row, (bytes / rows).max(1));
            pieces.push(Piece {
                file,
                group,
                rows: 0..rows,
                rows_before_in_file,
                rows_before,
                bytes_per_row,
            });
            rows_before += rows;
        }
    }
    pieces
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shares_cover_each_row_once_in_order_and_are_even() {
        for seed in 0..500 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut group = |_| {
                let rows = random.u64(0..400);
                Group { rows, bytes: rows * random.u64(1..4) }
            };
            // Few groups, or so many that each is far smaller than a share.
            let most = if seed % 2 == 0 { 7 } else { 300 };
            let files: Vec<Vec<Group>> = (0..seed % 5)
                .map(|file| (0..=file * seed % most).map(&mut group).collect())
                .collect();
            let count = 1 + seed as usize % 9;
            let shares = divide(pieces(files.iter().map(Vec::as_slice)), count);

            let rows = shares
                .iter()
                .flatten()
                .flat_map(|piece| piece.rows.clone().map(|row| piece.rows_before + row));
            assert!(
                rows.eq(0..files.iter().flatten().map(|group| group.rows).sum()),
                "seed {seed}"
            );
            let fair = files.iter().flatten().map(|group| group.bytes).sum::<u64>() / count as u64;
            for share in shares {
                let bytes: u64 = share
                    .iter()
                    .map(|piece| piece.rows.clone().count() as u64 * piece.bytes_per_row)
                    .sum();
                assert!(bytes.abs_diff(fair) <= fair / 8 + 4, "seed {seed}: {bytes} for {fair}");
            }
        }
    }
}
