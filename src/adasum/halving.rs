//! Vector halving and distance doubling, over a list of chunks.
//!
//! At each swap two ranks deal their chunks out between them, and each takes the products of its
//! share as the partner's copies arrive. The products are summed among all ranks that hold parts of
//! the two vectors. A chunk is combined only when it is next needed: just before it leaves, or while
//! its partner's next copy travels. In the end the chunks go back the way they came.
//!
//! A chunk that has left lends its memory to the next copy that arrives on its lane, and stays empty
//! until that one is combined. Chunks go back in reverse order, so the borrower always comes first.

use std::marker::PhantomData;

use bytemuck::{cast_slice, cast_slice_mut};
use futures::future::try_join;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use tracing::{Instrument, debug_span};

use super::chunks::Chunk;
use super::pair::{Blend, Products, Scales, UNSCALED};
use crate::collective::{Call, Float, LANES, Lane, Role, Step, Tree, cross};
use crate::comm::Rank;
use crate::error::Result;
use crate::memory::BufferMut;

pub(super) struct Halving<'a, T> {
    call: &'a Call<'a>,
    names: &'a [String],
    vacant: Mutex<Vacant>,
    values: PhantomData<T>,
}

/// The memory of chunks that have left, while nobody has borrowed it.
#[derive(Default)]
struct Vacant {
    by_address: FxHashMap<usize, BufferMut>,
    /// The address of what left last on each lane, at this level.
    latest: [Option<usize>; LANES],
}

impl Vacant {
    fn insert(&mut self, memory: BufferMut) -> usize {
        let address = memory.as_ptr().addr();
        self.by_address.insert(address, memory);
        address
    }

    fn borrow(&mut self, lane: Lane<'_>, len: usize) -> Option<BufferMut> {
        let fits = |address: &usize| self.by_address[address].len() == len;
        let address = self.latest[lane.number].take().filter(fits)?;
        self.by_address.remove(&address)
    }
}

/// A chunk that this rank still works on.
struct Held {
    chunk: Chunk,
    /// The partner's copy, until the two are combined.
    theirs: Option<BufferMut>,
    /// Whether that lies in the memory of a chunk that has left.
    borrows: bool,
    /// For each of its parts.
    products: Vec<Products>,
}

/// A chunk that stays and one that leaves, which cross on one lane.
type Crossing<Stays, Leaves> = (Option<Stays>, Option<Leaves>);

impl<'a, T: Float> Halving<'a, T> {
    pub fn new(call: &'a Call<'a>, names: &'a [String]) -> Self {
        Self { call, names, vacant: Mutex::default(), values: PhantomData }
    }

    pub async fn run(&self, tree: &Tree, chunks: Vec<Chunk>) -> Result<Vec<Chunk>> {
        let mut held: Vec<_> = chunks.into_iter().map(Held::from).collect();
        let (mut given, mut blends) = (Vec::new(), Vec::new());
        for (level, step) in tree.steps.iter().enumerate() {
            let is_mean = level < tree.within_node;
            self.vacant.lock().latest = [None; LANES];
            let crossed = self.call.in_lanes(deal(held, step), |lane, crossing| {
                self.cross(lane, step.partner, crossing, &blends, is_mean)
            });
            let (kept, left): (Vec<_>, Vec<_>) = crossed.await?.into_iter().unzip();
            held = kept.into_iter().flatten().collect();
            given.push(left.into_iter().flatten().collect::<Vec<_>>());
            blends = match step.role {
                Role::Give => Vec::new(),
                _ if is_mean => vec![Blend::plain(step.shares()); self.names.len()],
                _ => self.find_blends(&tree.steps[..=level], &held).await?,
            };
        }
        for (step, given) in tree.steps.iter().zip(given).rev() {
            let crossings = side_by_side(held, given).into_iter().rev().collect();
            let back = self.call.in_lanes(crossings, |lane, crossing| {
                self.cross_back(lane, step.partner, crossing, &blends)
            });
            let in_turn = |(own, theirs)| if step.first { [own, theirs] } else { [theirs, own] };
            held =
                back.await?.into_iter().rev().flat_map(in_turn).flatten().map(Held::from).collect();
        }
        Ok(held.into_iter().map(|held| held.chunk).collect())
    }

    /// Sends one chunk, and gets the partner's copy of another.
    async fn cross(
        &self,
        lane: Lane<'_>,
        partner: Rank,
        (stays, leaves): Crossing<Held, Held>,
        blends: &[Blend],
        is_mean: bool,
    ) -> Result<Crossing<Held, Chunk>> {
        let leaving = leaves.map(|held| self.send(lane, partner, self.combine(held, blends)));
        let staying = stays.map(|stays| async move {
            let len = stays.chunk.data.len();
            let lent = self.vacant.lock().borrow(lane, len);
            let borrows = lent.is_some();
            let arriving = lane.receive(partner, lent.map_or_else(|| lane.allocate(len), Ok)?);
            let chunk = self.combine(stays, blends);
            let theirs =
                arriving.instrument(debug_span!("receive", tensor = self.name_of(&chunk))).await?;
            let mut held = Held { chunk, theirs: Some(theirs), borrows, products: Vec::new() };
            if !is_mean {
                held.products = self.products(&held, |_| UNSCALED).collect();
            }
            Ok(held)
        });
        let (stayed, mut left) = cross(staying, leaving).await?;
        if let Some(Chunk { data, .. }) = &mut left {
            let vacant = &mut *self.vacant.lock();
            vacant.latest[lane.number] = Some(vacant.insert(data.split_off(0)));
        }
        Ok((stayed, left))
    }

    /// Sends one finished chunk, and gets another.
    async fn cross_back(
        &self,
        lane: Lane<'_>,
        partner: Rank,
        (own, given): Crossing<Held, Chunk>,
        blends: &[Blend],
    ) -> Result<Crossing<Chunk, Chunk>> {
        let leaving = own.map(|held| self.send(lane, partner, self.combine(held, blends)));
        let arriving = given.map(|chunk| async move {
            let home = self.vacant.lock().by_address.remove(&chunk.data.as_ptr().addr());
            let home = home.expect("its borrower has been combined");
            let span = debug_span!("receive", tensor = self.name_of(&chunk));
            Ok(Chunk { data: lane.receive(partner, home).instrument(span).await?, ..chunk })
        });
        cross(arriving, leaving).await.map(|(theirs, own)| (own, theirs))
    }

    fn send<'l>(
        &self,
        lane: Lane<'l>,
        to: Rank,
        chunk: Chunk,
    ) -> impl Future<Output = Result<Chunk>> + use<'l, T> {
        let span = debug_span!("send", tensor = self.name_of(&chunk));
        let sending = span.in_scope(|| lane.send_users(to, chunk.data));
        let contents = chunk.contents;
        async { Ok(Chunk { data: sending.await?, contents }) }.instrument(span)
    }

    /// The names of the tensors in a chunk.
    fn name_of(&self, chunk: &Chunk) -> String {
        let names: Vec<_> =
            chunk.contents.parts.iter().map(|(tensor, _)| &self.names[*tensor][..]).collect();
        names.join(", ")
    }

    fn combine(&self, Held { mut chunk, theirs, borrows, .. }: Held, blends: &[Blend]) -> Chunk {
        let Some(theirs) = theirs else { return chunk };
        for (tensor, bytes) in chunk.contents.parts.iter().cloned() {
            let _span = debug_span!("combine", tensor = self.names[tensor]).entered();
            blends[tensor].apply::<T>(
                cast_slice_mut(&mut chunk.data[bytes.clone()]),
                cast_slice(&theirs[bytes]),
            );
        }
        if borrows {
            self.vacant.lock().insert(theirs);
        }
        chunk
    }

    fn products(
        &self,
        held: &Held,
        scales: impl Fn(usize) -> Scales,
    ) -> impl Iterator<Item = Products> {
        let theirs = held.theirs.as_deref().unwrap_or_default();
        held.chunk.contents.parts.iter().cloned().map(move |(tensor, bytes)| {
            let _span = debug_span!("products", tensor = self.names[tensor]).entered();
            Products::of::<T>(
                cast_slice(&held.chunk.data[bytes.clone()]),
                cast_slice(&theirs[bytes]),
                scales(tensor),
            )
        })
    }

    /// Each tensor's blend for the last of `steps`.
    async fn find_blends(&self, steps: &[Step], held: &[Held]) -> Result<Vec<Blend>> {
        let parts = held.iter().flat_map(|held| held.products.iter().copied());
        let own = self.by_tensor(held, parts);
        let mut sums = self.sum(steps, own).await?;
        let scales: Vec<_> = sums.iter().map(Products::safe_scales).collect();
        // All these ranks have the same sums, so all or none go round again.
        if scales.iter().any(|&scales| scales != UNSCALED) {
            let parts = held.iter().flat_map(|held| self.products(held, |tensor| scales[tensor]));
            let own = self.by_tensor(held, parts);
            sums = self.sum(steps, own).await?;
        }
        Ok(sums.iter().zip(scales).map(|(sum, scales)| sum.blend(scales)).collect())
    }

    /// Adds up the products of the parts of `held`, in their order and not that of their arrival.
    fn by_tensor(&self, held: &[Held], parts: impl Iterator<Item = Products>) -> Vec<Products> {
        let mut sums = vec![Products::default(); self.names.len()];
        for ((tensor, _), products) in
            held.iter().flat_map(|held| &held.chunk.contents.parts).zip(parts)
        {
            sums[*tensor] += products;
        }
        sums
    }

    /// Sums with the partner of each swap so far. Only the last one holds the other vector.
    async fn sum(&self, steps: &[Step], mut sums: Vec<Products>) -> Result<Vec<Products>> {
        let lane = self.call.lane();
        for (level, step) in steps.iter().enumerate().filter(|(_, step)| step.role == Role::Swap) {
            let sending = lane.send(step.partner, lane.concatenate(&[cast_slice(&sums)])?);
            let span = debug_span!("sum products", tensor = self.names.join(", "));
            let room = lane.allocate(size_of_val(&sums[..]))?;
            let (theirs, _) =
                try_join(lane.receive(step.partner, room), sending).instrument(span).await?;
            for (sum, &more) in sums.iter_mut().zip(cast_slice::<_, Products>(&theirs)) {
                *sum += if level + 1 == steps.len() { more.mirrored() } else { more };
            }
        }
        Ok(sums)
    }
}

impl From<Chunk> for Held {
    fn from(chunk: Chunk) -> Self {
        Self { chunk, theirs: None, borrows: false, products: Vec::new() }
    }
}

/// At a swap, the first rank keeps the even chunks and the second the odd ones.
fn deal(held: Vec<Held>, step: &Step) -> Vec<Crossing<Held, Held>> {
    let (mut stay, mut leave) = (Vec::new(), Vec::new());
    for (index, held) in held.into_iter().enumerate() {
        let stays =
            step.role == Role::Keep || (step.role == Role::Swap && step.first == (index % 2 == 0));
        if stays { &mut stay } else { &mut leave }.push(held);
    }
    side_by_side(stay, leave)
}

fn side_by_side<S, L>(stay: Vec<S>, leave: Vec<L>) -> Vec<Crossing<S, L>> {
    let count = stay.len().max(leave.len());
    let (mut stay, mut leave) = (stay.into_iter(), leave.into_iter());
    (0..count).map(|_| (stay.next(), leave.next())).collect()
}
