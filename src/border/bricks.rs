//! A box cut into equal bricks, and the swaps that LAMMPS would make for it.

use bytemuck::cast_slice;
use futures::future::try_join;

use super::swaps::{Swap, Swaps};
use crate::collective::{Group, Term};
use crate::comm::Rank;
use crate::error::{Error, Result};

/// A position may lie outside its rank's brick by this share of the box, for rounding.
const SLACK: f64 = 1e-12;

/// A box from the origin, cut into one equal brick per rank. Ranks count along x, then y, then z.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Bricks {
    axes: [Axis; 3],
    cutoff: f64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
struct Axis {
    length: f64,
    periodic: bool,
    bricks: usize,
    /// How many ranks apart two neighbours are.
    stride: usize,
}

impl Bricks {
    /// The most bricks that the cutoff may reach across, along a periodic axis.
    pub const MAX_HOPS: usize = 64;

    /// `grid` has the number of bricks along each axis. A rank's ghosts are all images of atoms that
    /// lie within `cutoff` of its brick along every axis, even where that is more than the box.
    ///
    /// # Errors
    ///
    /// If a length or the cutoff is not positive and finite, an axis has no brick, or the cutoff
    /// reaches across more than [`MAX_HOPS`](Self::MAX_HOPS) bricks.
    pub fn new(
        lengths: [f64; 3],
        periodic: [bool; 3],
        grid: [usize; 3],
        cutoff: f64,
    ) -> Result<Self> {
        let invalid = |cause| Err(Error::Invalid(cause));
        if !lengths.iter().chain([&cutoff]).all(|&length| length > 0.0 && length.is_finite()) {
            return invalid(format!(
                "the box {lengths:?} and the cutoff {cutoff} must be positive and finite"
            ));
        }
        let ranks = grid
            .iter()
            .try_fold(1_u32, |ranks, &bricks| ranks.checked_mul(bricks.try_into().ok()?));
        if ranks.is_none_or(|ranks| ranks == 0) {
            return invalid(format!("the grid {grid:?} must have from 1 to {} bricks", u32::MAX));
        }
        let axes = [0, 1, 2].map(|axis| Axis {
            length: lengths[axis],
            periodic: periodic[axis],
            bricks: grid[axis],
            stride: grid[..axis].iter().product(),
        });
        if axes.iter().any(|axis| axis.periodic && axis.hops(cutoff) > Self::MAX_HOPS) {
            return invalid(format!(
                "the cutoff {cutoff} reaches across more than {} bricks of the box {lengths:?}",
                Self::MAX_HOPS
            ));
        }
        Ok(Self { axes, cutoff })
    }

    /// The grid for `ranks` whose bricks have the least surface.
    pub fn best_grid(lengths: [f64; 3], ranks: usize) -> [usize; 3] {
        let divisors = |of: usize| (1..=of).filter(move |divisor| of.is_multiple_of(*divisor));
        let grids =
            divisors(ranks).flat_map(|z| divisors(ranks / z).map(move |y| [ranks / z / y, y, z]));
        let surface =
            |grid: &[usize; 3]| (0..3).map(|axis| grid[axis] as f64 / lengths[axis]).sum::<f64>();
        grids.min_by(|a, b| surface(a).total_cmp(&surface(b))).unwrap_or([0; 3])
    }

    /// The image of `position` that lies in the box. Only periodic axes change.
    pub fn wrap(&self, position: [f64; 3]) -> [f64; 3] {
        [0, 1, 2].map(|index| self.axes[index].wrap(position[index]))
    }

    /// The rank whose brick holds the [wrapped](Self::wrap) position. Beyond a wall it is the nearest.
    pub fn owner(&self, position: [f64; 3]) -> Rank {
        let offset = |(axis, x): (&Axis, f64)| {
            ((axis.wrap(x) / axis.length * axis.bricks as f64) as usize).min(axis.bricks - 1)
                * axis.stride
        };
        Rank(self.axes.iter().zip(position).map(offset).sum::<usize>() as u32)
    }

    /// Works out this rank's swaps from the positions of its own atoms. They give the ghosts that
    /// LAMMPS's `comm_style brick` gives, in its order. Every rank must call this.
    ///
    /// # Errors
    ///
    /// See [`Group`], for cancel safety too. Ranks must agree on the bricks and have one each, and
    /// each position must be [wrapped](Self::wrap) and on its [owner](Self::owner).
    pub async fn swaps(&self, group: &mut Group, positions: &[[f64; 3]]) -> Result<Swaps> {
        let mut call = group.call("the brick decomposition")?;
        let (lane, rank) = (call.lane(), call.rank());
        let [lengths, cutoff] =
            [format!("{:?}", self.axes.map(|axis| axis.length)), self.cutoff.to_string()];
        let (periodic, grid) =
            (self.axes.map(|axis| axis.periodic), self.axes.map(|axis| axis.bricks));
        let terms: [(_, &dyn Term); 4] = [
            ("the box", &lengths),
            ("the periodic axes", &periodic),
            ("the grid", &grid),
            ("the cutoff", &cutoff),
        ];
        call.agree(self.check(rank, call.size(), positions).map(|()| &terms[..])).await?;

        let (mut rows, mut swaps) = (positions.to_vec(), Vec::new());
        for (index, axis) in self.axes.iter().enumerate() {
            let mut candidates = 0..rows.len();
            for hop in 0..axis.hops(self.cutoff) {
                for direction in [Direction::Down, Direction::Up] {
                    let (mut swap, slab) = axis.swap(rank, direction, hop, self.cutoff);
                    swap.shift.rotate_right(index);
                    swap.send = candidates
                        .clone()
                        .filter(|&row| slab.contains(&rows[row][index]))
                        .collect();
                    let shifted =
                        |&row: &usize| [0, 1, 2].map(|axis| rows[row][axis] + swap.shift[axis]);
                    // One more row goes first, since a message may not be empty.
                    let sent: Vec<_> =
                        [[0.0; 3]].into_iter().chain(swap.send.iter().map(shifted)).collect();
                    let sending = lane.send(swap.to, sent.into());
                    let (arrived, _) = try_join(lane.receive_any(swap.from), sending).await?;
                    swap.receive = arrived.len() / size_of::<[f64; 3]>() - 1;
                    rows.extend_from_slice(&cast_slice(&arrived)[1..]);
                    swaps.push(swap);
                }
                candidates = candidates.end..rows.len();
            }
        }
        call.finish();
        Ok(Swaps { local: positions.len(), ghosts: rows.len() - positions.len(), swaps })
    }

    fn check(&self, rank: Rank, ranks: usize, positions: &[[f64; 3]]) -> Result<(), String> {
        let grid = self.axes.map(|axis| axis.bricks);
        if grid.iter().product::<usize>() != ranks {
            return Err(format!(
                "the grid {grid:?} does not have one brick for each of {ranks} ranks"
            ));
        }
        let is_own = |position: &[f64; 3]| {
            self.axes.iter().zip(position).all(|(axis, &x)| axis.holds(rank, x))
        };
        match positions.iter().enumerate().find(|(_, position)| !is_own(position)) {
            None => Ok(()),
            Some((row, position)) => Err(format!(
                "row {row} lies at {position:?}, outside the rank's brick; wrap it, and move it to its owner"
            )),
        }
    }
}

#[derive(Clone, Copy)]
enum Direction {
    Down,
    Up,
}

impl Axis {
    fn wrap(&self, x: f64) -> f64 {
        let wrapped = if self.periodic { x.rem_euclid(self.length) } else { x };
        // A tiny negative number rounds to the length itself.
        if self.periodic && wrapped == self.length { 0.0 } else { wrapped }
    }

    fn hops(&self, cutoff: f64) -> usize {
        let hops = ((cutoff * self.bricks as f64 / self.length) as usize).saturating_add(1);
        if self.periodic { hops } else { hops.min(self.bricks - 1) }
    }

    fn place(&self, rank: Rank) -> usize {
        rank.index() / self.stride % self.bricks
    }

    fn bounds(&self, place: usize) -> [f64; 2] {
        [place, place + 1].map(|face| self.length * face as f64 / self.bricks as f64)
    }

    fn holds(&self, rank: Rank, x: f64) -> bool {
        let (place, slack) = (self.place(rank), SLACK * self.length);
        let [low, high] = self.bounds(place);
        x.is_finite()
            && (x >= low - slack || (!self.periodic && place == 0))
            && (x <= high + slack || (!self.periodic && place == self.bricks - 1))
    }

    /// A swap with no rows yet and its shift along x, and the coordinates of the rows that it sends.
    fn swap(
        &self,
        rank: Rank,
        direction: Direction,
        hop: usize,
        cutoff: f64,
    ) -> (Swap, std::ops::RangeInclusive<f64>) {
        let place = self.place(rank);
        let [low, high] = self.bounds(place);
        let neighbour = |ahead: usize| {
            Rank(
                (rank.index() + (place + ahead) % self.bricks * self.stride - place * self.stride)
                    as u32,
            )
        };
        let (below, above) = (neighbour(self.bricks - 1), neighbour(1));
        // A later hop passes on only what came from the other side.
        let middle = |otherwise: f64| if hop > 0 { (low + high) / 2.0 } else { otherwise };
        let (to, from, slab, crossing) = match direction {
            Direction::Down => (
                below,
                above,
                middle(f64::NEG_INFINITY)..=low + cutoff,
                (place == 0).then_some(self.length),
            ),
            Direction::Up => (
                above,
                below,
                high - cutoff..=middle(f64::INFINITY),
                (place == self.bricks - 1).then_some(-self.length),
            ),
        };
        let swap = Swap {
            shift: [crossing.unwrap_or(0.0), 0.0, 0.0],
            ..Swap::new(Vec::new(), to, from, 0)
        };
        let meets_wall = crossing.is_some() && !self.periodic;
        (swap, if meets_wall { f64::INFINITY..=f64::NEG_INFINITY } else { slab })
    }
}
