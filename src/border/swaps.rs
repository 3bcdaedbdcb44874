//! What users say about their ghosts, and whether it makes sense.

use serde::{Deserialize, Serialize};

use crate::comm::Rank;

/// One rank's rows, and where its ghosts come from.
///
/// Every rank has as many swaps. The rows that one rank sends in its n-th swap are those that the
/// destination receives in its n-th.
///
/// ```
/// use rankwire::border::{Border, Swap, Swaps};
/// use rankwire::{Communicator, Rank};
///
/// // A ring of cells, three on each rank, with one ghost from either side.
/// rankwire::run(|comm| async move {
///     let ahead = |steps| Rank::from_index((comm.rank().index() + steps) % comm.size());
///     let (left, right) = (ahead(comm.size() - 1), ahead(1));
///     let swaps = vec![Swap::new(vec![0], left, right, 1), Swap::new(vec![2], right, left, 1)];
///     let mut border = Border::new(&comm, "cells", &Swaps { local: 3, ghosts: 2, swaps }).await?;
///     let mut cells = [1.0, 2.0, 3.0, 0.0, 0.0];
///     border.forward(&mut cells, 1).await?;
///     assert_eq!(cells[3..], [1.0, 3.0]);
///     Ok(())
/// })
/// ```
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Swaps {
    /// How many rows this rank owns.
    pub local: usize,
    /// How many ghost rows follow them: the sum of the swaps' receive counts.
    pub ghosts: usize,
    /// In the order in which their ghosts are appended.
    pub swaps: Vec<Swap>,
}

/// One step of a LAMMPS-style exchange. A rank may swap with itself.
#[derive(Clone, Debug, PartialEq)]
pub struct Swap {
    /// The rows to send: local ones, or ghosts of earlier swaps.
    pub send: Vec<usize>,
    /// Where they go. It does not matter if there are none.
    pub to: Rank,
    /// Where this swap's ghosts come from. It does not matter if there are none.
    pub from: Rank,
    /// How many ghosts come.
    pub receive: usize,
    /// What [`forward_positions`](super::Border::forward_positions) adds to the rows that are sent,
    /// as they cross a periodic face.
    pub shift: [f64; 3],
}

impl Swap {
    /// A swap with no shift.
    pub fn new(send: Vec<usize>, to: Rank, from: Rank, receive: usize) -> Self {
        Self { send, to, from, receive, shift: [0.0; 3] }
    }
}

/// What the other ranks need to know of a swap.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Outline {
    to: Rank,
    send: usize,
    from: Rank,
    receive: usize,
}

impl Swaps {
    /// The most rows that a rank can have, ghosts included.
    pub const MAX_ROWS: usize = u32::MAX as usize;

    /// Checks what needs no other rank.
    pub(super) fn check(&self, ranks: usize) -> Result<(), String> {
        let mut rows = self.local;
        for (number, swap) in self.swaps.iter().enumerate() {
            if let Some(row) = swap.send.iter().find(|&&row| row >= rows) {
                return Err(format!(
                    "swap {number} sends row {row}, and there are {rows} rows by then"
                ));
            }
            let mut peers = [(swap.to, swap.send.len()), (swap.from, swap.receive)].into_iter();
            if let Some((peer, _)) = peers.find(|&(peer, rows)| rows > 0 && peer.index() >= ranks) {
                return Err(format!(
                    "swap {number} names rank {peer}, and there are {ranks} ranks"
                ));
            }
            rows = rows.saturating_add(swap.receive);
        }
        if rows > Self::MAX_ROWS {
            return Err(format!("there are {rows} rows, and the limit is {}", Self::MAX_ROWS));
        }
        match rows - self.local {
            received if received == self.ghosts => Ok(()),
            received => Err(format!(
                "the swaps receive {received} rows, and there are {} ghosts",
                self.ghosts
            )),
        }
    }

    pub(super) fn outline(&self) -> Vec<Outline> {
        let outline = |swap: &Swap| Outline {
            to: swap.to,
            send: swap.send.len(),
            from: swap.from,
            receive: swap.receive,
        };
        self.swaps.iter().map(outline).collect()
    }
}

/// Checks that each rank's swaps meet their like. All ranks have as many, and name ranks that exist.
pub(super) fn check_matching(outlines: &[Vec<Outline>]) -> Result<(), String> {
    for (rank, swaps) in Rank::all(outlines.len()).zip(outlines) {
        for (number, own) in swaps.iter().enumerate() {
            let sent = (own.send > 0).then_some((rank, own.to));
            for (source, destination) in
                sent.into_iter().chain((own.receive > 0).then_some((own.from, rank)))
            {
                let (out, into) =
                    (outlines[source.index()][number], outlines[destination.index()][number]);
                let sent = if out.to == destination { out.send } else { 0 };
                let expected = if into.from == source { into.receive } else { 0 };
                if sent != expected {
                    return Err(format!(
                        "in swap {number}, rank {source} sends {sent} rows to rank {destination}, which expects {expected} from it"
                    ));
                }
            }
        }
    }
    Ok(())
}
