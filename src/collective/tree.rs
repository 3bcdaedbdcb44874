//! The order in which ranks combine their values.
//!
//! Ranks are split into a power of two of bunches of neighbours, the larger ones first. Each bunch
//! folds into its first rank, and those then swap at distances 1, 2, 4 and so on. Only neighbours
//! are ever combined, so an operation need not commute.

use crate::comm::{Rank, Topology};

/// One meeting of two ranks, each of which stands for some others.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Step {
    pub(crate) partner: Rank,
    pub(crate) role: Role,
    /// Whether this side's ranks come first.
    pub(crate) first: bool,
    /// How many ranks this side and the other stand for.
    pub(crate) weights: [usize; 2],
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Role {
    /// Takes the partner's values, and goes on alone.
    Keep,
    /// Gives its values, and only waits for the result. It is a rank's last step.
    Give,
    /// Both go on.
    Swap,
}

impl Step {
    /// The step with the two sides' values in each other's places.
    pub(crate) fn mirrored(&self) -> Self {
        Self { first: !self.first, weights: [self.weights[1], self.weights[0]], ..*self }
    }

    /// What each side counts for in a mean.
    pub(crate) fn shares(&self) -> [f64; 2] {
        self.weights.map(|weight| weight as f64 / (self.weights[0] + self.weights[1]) as f64)
    }
}

/// One rank's steps.
#[derive(Debug)]
pub(crate) struct Tree {
    pub steps: Vec<Step>,
    /// How many of the first steps stay within a node.
    pub within_node: usize,
    /// How many ranks take part in the swaps.
    pub width: usize,
}

/// A cut of `len` members into `width` bunches.
#[derive(Clone, Copy)]
struct Bunches {
    len: usize,
    width: usize,
}

impl Bunches {
    fn most(len: usize) -> Self {
        Self { len, width: 1 << len.ilog2() }
    }

    fn start(self, bunch: usize) -> usize {
        bunch * (self.len / self.width) + bunch.min(self.len % self.width)
    }

    fn of(self, member: usize) -> usize {
        let (small, large) = (self.len / self.width, self.len % self.width);
        (member / (small + 1)).max(member.saturating_sub(large) / small)
    }

    /// Adds the steps of `member`, and says whether it lasts to the end.
    fn walk(self, member: usize, rank: impl Fn(usize) -> Rank, steps: &mut Vec<Step>) -> bool {
        let bunch = self.of(member);
        let (start, end) = (self.start(bunch), self.start(bunch + 1));
        for distance in distances(end - start) {
            let other = start + ((member - start) ^ distance);
            if other < end {
                let first = member < other;
                let role = if first { Role::Keep } else { Role::Give };
                let weights = [member, other].map(|from| distance.min(end - from));
                steps.push(Step { partner: rank(other), role, first, weights });
                if !first {
                    return false;
                }
            }
        }
        steps.extend(distances(self.width).map(|distance| {
            let other = bunch ^ distance;
            let weights = [bunch, other].map(|bunch| {
                let from = bunch / distance * distance;
                self.start(from + distance) - self.start(from)
            });
            Step {
                partner: rank(self.start(other)),
                role: Role::Swap,
                first: bunch < other,
                weights,
            }
        }));
        true
    }
}

fn distances(below: usize) -> impl Iterator<Item = usize> {
    (0..).map(|power| 1 << power).take_while(move |&distance| distance < below)
}

impl Tree {
    pub fn flat(rank: Rank, size: usize) -> Self {
        let (bunches, mut steps) = (Bunches::most(size), Vec::new());
        bunches.walk(rank.index(), |member| Rank(member as u32), &mut steps);
        Self { steps, within_node: 0, width: bunches.width }
    }

    /// Combines each node's ranks first, and then the nodes.
    pub fn by_node(rank: Rank, size: usize, topology: &Topology) -> Self {
        let mut nodes = vec![Vec::new(); topology.nodes()];
        for rank in Rank::all(size) {
            nodes[topology.node_of(rank).expect("each rank has a node")].push(rank);
        }
        // Every node ends with as many ranks, so that each finds its like on the others.
        let width = Bunches::most(nodes.iter().map(Vec::len).min().unwrap_or(1)).width;
        let bunches = |node: usize| Bunches { len: nodes[node].len(), width };
        let (node, member, mut steps) = (topology.node(), topology.rank_on_node(), Vec::new());
        debug_assert_eq!(nodes[node][member], rank);
        let lasts = bunches(node).walk(member, |member| nodes[node][member], &mut steps);
        let (within_node, across) = (steps.len(), Bunches::most(nodes.len()));
        if lasts {
            let bunch = bunches(node).of(member);
            across.walk(node, |node| nodes[node][bunches(node).start(bunch)], &mut steps);
        }
        Self { steps, within_node, width: width * across.width }
    }

    /// The steps of a flat tree with only one side going on from each, and the rank that is left
    /// with the result: `root`, or the first of its bunch.
    pub fn towards(&self, root: Rank, rank: Rank, size: usize) -> (Vec<Step>, Rank) {
        let bunches = Bunches::most(size);
        let [goal, own] = [root, rank].map(|rank| bunches.of(rank.index()));
        let mut steps = Vec::new();
        for mut step in self.steps.iter().copied() {
            if step.role == Role::Swap {
                let distance = own ^ bunches.of(step.partner.index());
                step.role = if (own ^ goal) & distance == 0 { Role::Keep } else { Role::Give };
            }
            steps.push(step);
            if step.role == Role::Give {
                break;
            }
        }
        (steps, Rank(bunches.start(goal) as u32))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Plays all ranks' steps, joining lists of ranks, and gives the lists of those that last.
    fn play(trees: &[Tree]) -> Vec<Vec<usize>> {
        let mut held: Vec<Vec<usize>> = (0..trees.len()).map(|rank| vec![rank]).collect();
        let mut next = vec![0; trees.len()];
        let meeting = |next: &[usize], rank: usize| {
            let own = *trees[rank].steps.get(next[rank])?;
            let theirs = *trees[own.partner.index()].steps.get(next[own.partner.index()])?;
            (own.first && theirs.partner.index() == rank).then_some((rank, own, theirs))
        };
        while let Some((rank, own, theirs)) = (0..trees.len()).find_map(|rank| meeting(&next, rank))
        {
            let other = own.partner.index();
            assert!(!theirs.first && own.weights == [theirs.weights[1], theirs.weights[0]]);
            if trees[rank].within_node == 0 || next[rank] < trees[rank].within_node {
                assert_eq!(own.weights, [held[rank].len(), held[other].len()]);
            }
            held[rank] = [&held[rank][..], &held[other]].concat();
            held[other] = if theirs.role == Role::Give { Vec::new() } else { held[rank].clone() };
            (next[rank], next[other]) = (next[rank] + 1, next[other] + 1);
        }
        assert!(trees.iter().zip(next).all(|(tree, next)| tree.steps.len() == next));
        held.retain(|ranks| !ranks.is_empty());
        assert_eq!(held.len(), trees[0].width);
        held
    }

    #[test]
    fn every_rank_is_combined_once_and_in_order() {
        for size in 1..70 {
            let trees: Vec<_> = Rank::all(size).map(|rank| Tree::flat(rank, size)).collect();
            assert!(play(&trees).iter().all(|ranks| ranks.iter().copied().eq(0..size)));
        }
    }

    #[test]
    fn uneven_and_interleaved_nodes_are_combined_node_by_node() {
        let mut random = fastrand::Rng::with_seed(1);
        for size in 20..90 {
            let labels: Vec<_> =
                (0..size).map(|rank| (rank + random.usize(..2) * (rank / 10)) % 5).collect();
            let topology = |rank| Topology::new(rank, &labels);
            let trees: Vec<_> =
                Rank::all(size).map(|rank| Tree::by_node(rank, size, &topology(rank))).collect();
            let mut expected: Vec<_> = (0..size).collect();
            expected.sort_by_key(|&rank| topology(Rank(rank as u32)).node());
            if trees.iter().all(|tree| tree.within_node > 0) {
                assert!(play(&trees).iter().all(|ranks| *ranks == expected));
            }
        }
    }
}
