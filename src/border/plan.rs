//! From swaps to a single round: each ghost is followed to its owner, and each owner told what to send.
//!
//! A row goes to a neighbour once, however many periodic images it has there.

use std::collections::BTreeMap;

use bytemuck::{Pod, Zeroable, cast_slice};
use futures::future::try_join;

use super::rows::Images;
use super::swaps::{Swaps, check_matching};
use crate::collective::{Group, Term};
use crate::comm::{Communicator, Rank};
use crate::error::{Error, Result};

pub(super) struct Plan {
    pub local: usize,
    /// For each ghost, what its position differs by from its owner's.
    pub shifts: Vec<[f64; 3]>,

    /// The local rows that have ghosts on this same rank.
    pub own_rows: Vec<u32>,
    pub own_images: Images,
}

/// A rank that has ghosts of our rows, or whose rows we have ghosts of.
pub(super) struct Neighbour {
    pub rank: Rank,
    /// The local rows that it has ghosts of.
    pub rows: Vec<u32>,
    /// Our ghosts of each row that it sends.
    pub images: Images,
    /// How many rows, and how many rows' images, the neighbours before it have.
    pub before: [usize; 2],
}

/// The row that a ghost is an image of.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Origin {
    rank: u32,
    row: u32,
    shift: [f64; 3],
}

impl Plan {
    /// Also gives the neighbours, in rank order.
    pub async fn new(group: &mut Group, swaps: &Swaps) -> Result<(Self, Vec<Neighbour>)> {
        let (rank, size) = (group.comm().rank(), group.comm().size());
        check(group, swaps).await?;
        let origins = trace(group, swaps).await?;

        let mut ghosts: Vec<u32> = (0..origins.len() as u32).collect();
        let origin = |ghost: &u32| (origins[*ghost as usize].rank, origins[*ghost as usize].row);
        ghosts.sort_by_key(origin);
        let (mut wanted, mut counts) = (Vec::new(), vec![0; size]);
        let mut images = BTreeMap::<u32, Images>::new();
        for same in ghosts.chunk_by(|a, b| origin(a) == origin(b)) {
            let (owner, row) = origin(&same[0]);
            wanted.push(row);
            counts[owner as usize] += 1;
            images.entry(owner).or_default().push(same);
        }
        let mut asked = Vec::new();
        let counts = group.alltoallv(&mut wanted, &counts, &mut asked).await?;

        let mut asked = &asked[..];
        let mut neighbours: Vec<_> = Rank::all(size)
            .zip(counts)
            .map(|(rank, count)| Neighbour {
                rank,
                rows: asked.split_off(..count).expect("the counts add up").to_vec(),
                images: images.remove(&rank.0).unwrap_or_default(),
                before: [0; 2],
            })
            .collect();
        let own = neighbours.remove(rank.index());
        neighbours.retain(|neighbour| neighbour.rows.len() + neighbour.images.len() > 0);

        let mut before = [0; 2];
        for neighbour in &mut neighbours {
            neighbour.before = before;
            before = [before[0] + neighbour.rows.len(), before[1] + neighbour.images.len()];
        }
        let shifts = origins.iter().map(|origin| origin.shift).collect();
        Ok((
            Self { local: swaps.local, shifts, own_rows: own.rows, own_images: own.images },
            neighbours,
        ))
    }
}

/// Gives every rank the same verdict.
async fn check(group: &mut Group, swaps: &Swaps) -> Result<()> {
    let (mut call, count) = (group.call("the border plan")?, swaps.swaps.len());
    let terms: [(_, &dyn Term); 1] = [("the number of swaps", &count)];
    call.agree(swaps.check(call.size()).map(|()| &terms[..])).await?;
    call.finish();
    drop(call);
    let outlines = group.allgather_serde(&swaps.outline()).await?;
    check_matching(&outlines).map_err(|cause| Error::Invalid(format!("the border plan: {cause}")))
}

/// Runs the swaps on the rows' origins, and gives those of the ghosts.
async fn trace(group: &mut Group, swaps: &Swaps) -> Result<Vec<Origin>> {
    let mut call = group.call("the border plan")?;
    let (lane, rank) = (call.lane(), call.rank());
    let mut origins: Vec<Origin> = Vec::with_capacity(swaps.ghosts);
    for swap in &swaps.swaps {
        let origin = |&row: &usize| {
            let own = Origin { rank: rank.0, row: row as u32, shift: [0.0; 3] };
            let origin = row.checked_sub(swaps.local).map_or(own, |ghost| origins[ghost]);
            Origin { shift: [0, 1, 2].map(|axis| origin.shift[axis] + swap.shift[axis]), ..origin }
        };
        let sent: Vec<_> = swap.send.iter().map(origin).collect();
        let sending = lane.send(swap.to, sent.into());
        let room = lane.allocate(swap.receive * size_of::<Origin>())?;
        let (arrived, _) = try_join(lane.receive(swap.from, room), sending).await?;
        origins.extend_from_slice(cast_slice(&arrived));
    }
    call.finish();
    Ok(origins)
}
