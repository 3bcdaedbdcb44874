//! The exchanges themselves: one message to each neighbour and one back, in buffers that are kept.
//!
//! A message begins with what its sender is doing, and goes even where it has no rows. So neighbours
//! that disagree always find out, and no rank runs more than one exchange ahead.

use bytemuck::{Pod, Zeroable, cast_slice, cast_slice_mut};
use futures::future::try_join;

use super::plan::{Neighbour, Plan};
use super::rows::{self, Pick, Value};
use super::swaps::Swaps;
use crate::collective::{Call, Group, Lane};
use crate::comm::Request;
use crate::error::{Error, Result};
use crate::job::Comm;
use crate::memory::{Buffer, BufferMut};

/// A rank's plan for exchanging rows with its neighbours.
///
/// Every rank makes the same exchanges in the same order, though only neighbours wait for each other.
/// After the first with rows of some size, one with rows no larger allocates nothing.
///
/// # Errors
///
/// If a rank's slice does not hold its rows, or neighbours differ in the direction, the type or the
/// width, the exchange fails and the border ends, as a [`Group`] does. Other ranks get the cause as
/// soon as they need something from one that has ended.
///
/// # Cancel safety
///
/// Dropping an exchange that has started ends the border. Its rows may be partly exchanged.
pub struct Border {
    group: Group,
    plan: Plan,
    links: Links,
}

/// One message of each kind for each neighbour.
struct Links {
    outgoing: Vec<Message>,
    incoming: Vec<Message>,
}

/// A buffer that is cut to each message's length, and made whole again.
#[derive(Default)]
struct Message {
    body: Option<BufferMut>,
    unused: Option<BufferMut>,
    transfer: Option<Request>,
}

#[derive(Clone, Copy, PartialEq, Pod, Zeroable)]
#[repr(C)]
struct Header {
    is_reverse: u32,
    value_bytes: u32,
    width: u64,
}

/// The header has a cache line to itself, so that rows start on one.
const HEADER: usize = 64;

/// A receive into less would be posted ahead, and its message could take a detour through the pool.
const LEAST_ROOM: usize = 2 << 10;

impl Border {
    /// Builds the plan, and checks it on all ranks together. To change it, build a new one, which
    /// may have the same name.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] on every rank if a row or a rank is out of range, or counts disagree.
    /// Otherwise as [`Group::new`], for cancel safety too.
    pub async fn new(comm: &Comm, name: &str, swaps: &Swaps) -> Result<Self> {
        let mut group = Group::new(comm, name).await?;
        let plan = Plan::new(&mut group, swaps).await?;
        let messages = || plan.neighbours.iter().map(|_| Message::default()).collect();
        let links = Links { outgoing: messages(), incoming: messages() };
        Ok(Self { group, plan, links })
    }

    /// How many rows this rank owns.
    pub fn local(&self) -> usize {
        self.plan.local
    }

    /// How many rows this rank has, ghosts included.
    pub fn rows(&self) -> usize {
        self.plan.local + self.plan.shifts.len()
    }

    /// For each ghost, the sum of the [shifts](super::Swap::shift) on its way here.
    pub fn shifts(&self) -> &[[f64; 3]] {
        &self.plan.shifts
    }

    /// Fills the ghost rows of `rows`, each of `width` values, from their owners.
    ///
    /// # Errors
    ///
    /// See [`Border`].
    pub async fn forward<T: Value>(&mut self, rows: &mut [T], width: usize) -> Result<()> {
        self.start_forward(rows, width)?.finish(rows).await
    }

    /// A [`forward`](Self::forward) that also shifts the ghosts that have crossed a periodic face.
    ///
    /// # Errors
    ///
    /// See [`Border`].
    pub async fn forward_positions(&mut self, positions: &mut [[f64; 3]]) -> Result<()> {
        self.forward(positions.as_flattened_mut(), 3).await?;
        for (ghost, shift) in positions[self.plan.local..].iter_mut().zip(&self.plan.shifts) {
            *ghost = [0, 1, 2].map(|axis| ghost[axis] + shift[axis]);
        }
        Ok(())
    }

    /// Adds each ghost row to the row that it is an image of, and zeroes it. The order of addition
    /// is fixed: this rank's own images, and then each neighbour's sum, by rank.
    ///
    /// # Errors
    ///
    /// See [`Border`].
    pub async fn reverse<T: Value>(&mut self, rows: &mut [T], width: usize) -> Result<()> {
        self.start_reverse(rows, width)?.finish(rows).await
    }

    /// Sends the local rows as they are now, and returns at once. They may then be read and changed.
    /// The ghosts are not whole until [`Forward::finish`].
    ///
    /// # Errors
    ///
    /// See [`Border`].
    pub fn start_forward<T: Value>(
        &mut self,
        rows: &mut [T],
        width: usize,
    ) -> Result<Forward<'_, T>> {
        let mut exchange = self.begin::<T>(false, width)?;
        let (local, ghosts) = exchange.split(rows)?;
        exchange.start(|neighbour, packed| rows::pack(local, &neighbour.rows, packed, width))?;
        let Plan { own_rows, own_images, .. } = exchange.plan;
        rows::spread(local, Pick::Rows(own_rows), own_images, ghosts, width);
        Ok(Forward(exchange))
    }

    /// Sends the ghost rows as they are now, zeroes them, and returns at once. More may then be added
    /// to the local rows, which are not whole until [`Reverse::finish`].
    ///
    /// # Errors
    ///
    /// See [`Border`].
    pub fn start_reverse<T: Value>(
        &mut self,
        rows: &mut [T],
        width: usize,
    ) -> Result<Reverse<'_, T>> {
        let mut exchange = self.begin::<T>(true, width)?;
        let (local, ghosts) = exchange.split(rows)?;
        exchange.start(|neighbour, sums| {
            rows::collect(ghosts, &neighbour.images, Pick::InTurn, sums, width)
        })?;
        let Plan { own_rows, own_images, .. } = exchange.plan;
        rows::collect(ghosts, own_images, Pick::Rows(own_rows), local, width);
        Ok(Reverse(exchange))
    }

    fn begin<T>(&mut self, is_reverse: bool, width: usize) -> Result<Exchange<'_, T>> {
        Ok(Exchange {
            call: self.group.call(if is_reverse {
                "reverse exchange"
            } else {
                "forward exchange"
            })?,
            plan: &self.plan,
            links: &mut self.links,
            header: Header {
                is_reverse: is_reverse.into(),
                value_bytes: size_of::<T>() as u32,
                width: width as u64,
            },
            values: std::marker::PhantomData,
        })
    }
}

/// A forward exchange under way. Dropping it ends the [`Border`].
#[must_use = "the ghosts are filled by `finish`"]
pub struct Forward<'a, T>(Exchange<'a, T>);

impl<T: Value> Forward<'_, T> {
    /// Waits for the neighbours' rows, and fills the ghosts of the same `rows` as at the start.
    ///
    /// # Errors
    ///
    /// See [`Border`].
    pub async fn finish(self, rows: &mut [T]) -> Result<()> {
        let (width, (_, ghosts)) = (self.0.width(), self.0.split(rows)?);
        self.0
            .finish(|neighbour, packed| {
                rows::spread(packed, Pick::InTurn, &neighbour.images, ghosts, width)
            })
            .await
    }
}

/// A reverse exchange under way. Dropping it ends the [`Border`].
#[must_use = "the neighbours' ghosts are added by `finish`"]
pub struct Reverse<'a, T>(Exchange<'a, T>);

impl<T: Value> Reverse<'_, T> {
    /// Waits for the neighbours' ghosts, and adds them to the same `rows` as at the start.
    ///
    /// # Errors
    ///
    /// See [`Border`].
    pub async fn finish(self, rows: &mut [T]) -> Result<()> {
        let (width, (local, _)) = (self.0.width(), self.0.split(rows)?);
        self.0.finish(|neighbour, sums| rows::add_packed(sums, &neighbour.rows, local, width)).await
    }
}

struct Exchange<'a, T> {
    call: Call<'a>,
    plan: &'a Plan,
    links: &'a mut Links,
    header: Header,
    values: std::marker::PhantomData<T>,
}

impl<T: Value> Exchange<'_, T> {
    fn width(&self) -> usize {
        self.header.width as usize
    }

    /// The local rows and the ghosts.
    fn split<'r>(&self, rows: &'r mut [T]) -> Result<(&'r mut [T], &'r mut [T])> {
        let (local, ghosts, width) = (self.plan.local, self.plan.shifts.len(), self.width());
        if width > 0 && (local + ghosts).checked_mul(width) == Some(rows.len()) {
            return Ok(rows.split_at_mut(local * width));
        }
        let cause = format!(
            "{} values are not {local} local and {ghosts} ghost rows of width {width}",
            rows.len()
        );
        Err(self.call.lane().fail(Error::Invalid(cause)))
    }

    fn start(&mut self, mut pack: impl FnMut(&Neighbour, &mut [T])) -> Result<()> {
        let (lane, Links { outgoing, incoming }) = (self.call.lane(), &mut *self.links);
        for ((neighbour, outgoing), incoming) in
            self.plan.neighbours.iter().zip(outgoing).zip(incoming)
        {
            let [out, into] = self.header.lens(neighbour);
            // Either direction fits both buffers.
            let room = out.max(into).max(LEAST_ROOM);
            let mut packed = outgoing.take(lane, out, room)?;
            packed[..HEADER].fill(0);
            packed[..size_of::<Header>()].copy_from_slice(bytemuck::bytes_of(&self.header));
            pack(neighbour, cast_slice_mut(&mut packed[HEADER..]));
            outgoing.transfer = Some(lane.start_send(neighbour.rank, packed.freeze()));
            let room = incoming.take(lane, room, room)?;
            incoming.transfer = Some(lane.start_receive(neighbour.rank, room));
        }
        Ok(())
    }

    async fn finish(mut self, mut unpack: impl FnMut(&Neighbour, &[T])) -> Result<()> {
        let (lane, rank, header, neighbours) =
            (self.call.lane(), self.call.rank(), self.header, &self.plan.neighbours);
        let Links { outgoing, incoming } = &mut *self.links;
        let receiving = async {
            for (neighbour, incoming) in neighbours.iter().zip(incoming) {
                let transfer = incoming.transfer.take().expect("it was started");
                let arrived = lane.received_fitting(neighbour.rank, transfer).await?;
                let theirs =
                    arrived.as_ref().and_then(|arrived| arrived.data().get(..size_of::<Header>()));
                let theirs = theirs.map(bytemuck::pod_read_unaligned::<Header>);
                let Some(arrived) = arrived.filter(|arrived| {
                    theirs == Some(header) && arrived.len == header.lens(neighbour)[1]
                }) else {
                    let theirs =
                        theirs.map_or("one of larger rows".into(), |theirs| theirs.to_string());
                    let cause =
                        format!("rank {rank} makes {header}, and rank {} {theirs}", neighbour.rank);
                    return Err(lane.fail(Error::Invalid(cause)));
                };
                unpack(neighbour, cast_slice(&arrived.data()[HEADER..]));
                incoming.put_back(lane, arrived.buffer)?;
            }
            Ok(())
        };
        let sending = async {
            for (neighbour, outgoing) in neighbours.iter().zip(outgoing) {
                let transfer = outgoing.transfer.take().expect("it was started");
                outgoing.put_back(lane, lane.sent(neighbour.rank, transfer).await?)?;
            }
            Ok(())
        };
        try_join(receiving, sending).await?;
        self.call.finish();
        Ok(())
    }
}

impl<T> Drop for Exchange<'_, T> {
    /// Open receives would take the neighbours' last messages from the group's keeper.
    fn drop(&mut self) {
        let Links { outgoing, incoming } = &mut *self.links;
        outgoing.iter_mut().chain(incoming).for_each(|message| message.transfer = None);
    }
}

impl Header {
    /// The lengths of the message to a neighbour, and of the one from it.
    fn lens(&self, neighbour: &Neighbour) -> [usize; 2] {
        let (ours, theirs) = (neighbour.rows.len(), neighbour.images.len());
        let rows = if self.is_reverse == 0 { [ours, theirs] } else { [theirs, ours] };
        rows.map(|rows| HEADER + rows * self.width as usize * self.value_bytes as usize)
    }
}

impl std::fmt::Display for Header {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let direction = if self.is_reverse == 0 { "forward" } else { "reverse" };
        write!(f, "a {direction} exchange of {} f{} per row", self.width, 8 * self.value_bytes)
    }
}

impl Message {
    /// The first `len` bytes of a buffer of at least `room`.
    fn take(&mut self, lane: Lane<'_>, len: usize, room: usize) -> Result<BufferMut> {
        let kept = self.body.take().filter(|kept| kept.len() >= room);
        let mut body = kept.map_or_else(|| lane.allocate(room), Ok)?;
        self.unused = Some(body.split_off(len));
        Ok(body)
    }

    fn put_back(&mut self, lane: Lane<'_>, body: Buffer) -> Result<()> {
        let body = self.body.insert(lane.writable(body)?);
        body.unsplit(self.unused.take().expect("it was taken")).expect("the parts of one buffer");
        Ok(())
    }
}

impl std::fmt::Debug for Border {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let (local, rows, neighbours) = (self.local(), self.rows(), self.plan.neighbours.len());
        write!(f, "Border({local} of {rows} rows are local, {neighbours} neighbours)")
    }
}

impl<T> std::fmt::Debug for Forward<'_, T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Forward").finish_non_exhaustive()
    }
}

impl<T> std::fmt::Debug for Reverse<'_, T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Reverse").finish_non_exhaustive()
    }
}
