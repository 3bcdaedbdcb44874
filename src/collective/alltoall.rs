//! Each rank gives each rank its own values.
//!
//! The opening carries the ranks' counts, and the values of each rank that has few. In a group so large
//! that all counts would not fit there, each peer is sent its own.

use std::any::type_name;

use bytemuck::{Pod, cast_slice};
use futures::future::try_join;

use super::group::{Call, Group};
use super::lane::Lane;
use super::opening::SMALL_BYTES;
use super::pieces::{join, parts};
use super::terms::Term;
use crate::comm::Rank;
use crate::error::Result;
use crate::memory::BufferMut;

const WORD: usize = size_of::<usize>();

/// What one rank has for this one.
#[derive(Clone, Copy)]
enum Share<'a> {
    Here(&'a [u8]),
    /// So many bytes are to be received.
    Coming(usize),
}

impl Share<'_> {
    fn len(&self) -> usize {
        match *self {
            Self::Here(bytes) => bytes.len(),
            Self::Coming(len) => len,
        }
    }
}

impl Group {
    /// Sends the first `counts[0]` of `values` to rank 0, the next `counts[1]` to rank 1, and so on.
    /// It fills `received` with what the ranks have for this one, in rank order, and gives how many
    /// came from each. `values` stays as it is, and `received` keeps its memory where that suffices.
    ///
    /// ```
    /// # use rankwire::{Communicator, collective::Group};
    /// # rankwire::run(|comm| async move {
    /// # let mut group = Group::new(&comm, "example").await?;
    /// let (mut values, mut received) = (vec![1.5_f32; 2 * comm.size()], Vec::new());
    /// let counts = group.alltoallv(&mut values, &vec![2; comm.size()], &mut received).await?;
    /// assert_eq!((counts[0], received.len()), (2, 2 * comm.size()));
    /// # Ok(()) })
    /// ```
    ///
    /// # Errors
    ///
    /// See [`Group`]. Ranks must agree on the type, and each one's counts must add up to its length.
    pub async fn alltoallv<T: Pod + Send + Sync>(
        &mut self,
        values: &mut Vec<T>,
        counts: &[usize],
        received: &mut Vec<T>,
    ) -> Result<Vec<usize>> {
        const { assert!(size_of::<T>() > 0, "values need a size") };
        let mut call = self.call("alltoallv")?;
        let (lane, rank, size, type_name) =
            (call.lane(), call.rank(), call.size(), type_name::<T>());
        let terms: [(_, &dyn Term); 1] = [("the type", &type_name)];
        let arguments = check(size, values.len(), counts).map(|()| &terms[..]);
        let lens: Vec<_> =
            counts.iter().map(|count| count.saturating_mul(size_of::<T>())).collect();
        let fits = |bytes: usize| size * size * WORD + size * bytes <= SMALL_BYTES;
        let (is_small, tells_all) = (fits(size_of_val(&values[..])), fits(0));
        let own: [&[u8]; 2] = [
            if tells_all { cast_slice(&lens) } else { &[] },
            if is_small { cast_slice(values) } else { &[] },
        ];
        let opened = call.open_with_each(arguments, &own).await?;
        let mut shares = if tells_all {
            Rank::all(size)
                .zip(&opened)
                .map(|(source, told)| {
                    share_of(rank, size, told).ok_or_else(|| lane.malformed(source))
                })
                .collect::<Result<_>>()?
        } else {
            exchange_lens(&call, &lens).await?
        };
        if is_small {
            let counts = receive(lane, &shares, received).await?;
            call.finish();
            return Ok(counts);
        }
        let mut outgoing: Vec<_> =
            Rank::all(size).zip(parts(call.lend(values), lens.into_iter())).collect();
        // Starting with the next rank, so that not everyone turns to rank 0 at once.
        outgoing.rotate_left(rank.index());
        let sending: Vec<_> =
            outgoing.drain(1..).map(|(peer, part)| lane.send(peer, part)).collect();
        shares[rank.index()] = Share::Here(&outgoing[0].1);
        let (counts, mut back) =
            try_join(receive(lane, &shares, received), in_turn(sending)).await?;
        back.extend(outgoing.into_iter().map(|(_, own)| own));
        *values = join(back);
        call.finish();
        Ok(counts)
    }
}

fn check(size: usize, values: usize, counts: &[usize]) -> Result<(), String> {
    let total = counts.iter().fold(0, |total: usize, &count| total.saturating_add(count));
    match counts.len() {
        len if len != size => Err(format!("{size} ranks have {len} counts")),
        _ if total != values => {
            Err(format!("the counts add up to {total}, and there are {values} values"))
        }
        _ => Ok(()),
    }
}

/// Tells each rank how many bytes it gets, and hears the same from each.
async fn exchange_lens(call: &Call<'_>, lens: &[usize]) -> Result<Vec<Share<'static>>> {
    let (lane, ranks) = (call.lane(), Rank::all(call.size()));
    let telling =
        ranks.clone().zip(lens).map(|(peer, &len)| lane.send(peer, vec![len].into())).collect();
    let hearing = async {
        let mut shares = Vec::with_capacity(lens.len());
        for source in ranks {
            let len = words(&lane.receive_any(source).await?).next();
            shares.push(Share::Coming(len.ok_or_else(|| lane.malformed(source))?));
        }
        Ok(shares)
    };
    Ok(try_join(hearing, in_turn(telling)).await?.0)
}

/// Awaits transfers that have all been started.
async fn in_turn(
    transfers: Vec<impl Future<Output = Result<BufferMut>>>,
) -> Result<Vec<BufferMut>> {
    let mut buffers = Vec::with_capacity(transfers.len());
    for transfer in transfers {
        buffers.push(transfer.await?);
    }
    Ok(buffers)
}

fn words(bytes: &[u8]) -> impl Iterator<Item = usize> {
    bytes.as_chunks::<WORD>().0.iter().map(|word| usize::from_ne_bytes(*word))
}

/// The share of `rank`, from a peer's lengths and whatever values came with them.
fn share_of(rank: Rank, size: usize, told: &[u8]) -> Option<Share<'_>> {
    let (lens, values) = told.split_at_checked(size * WORD)?;
    let len = words(lens).nth(rank.index())?;
    if values.is_empty() {
        return Some(Share::Coming(len));
    }
    values.get(words(lens).take(rank.index()).sum()..)?.get(..len).map(Share::Here)
}

/// Gives the count of each share.
async fn receive<T: Pod + Send + Sync>(
    lane: Lane<'_>,
    shares: &[Share<'_>],
    received: &mut Vec<T>,
) -> Result<Vec<usize>> {
    let counts: Vec<_> = shares.iter().map(|share| share.len() / size_of::<T>()).collect();
    let total = counts.iter().sum();
    if total > received.capacity() {
        *received = bytemuck::zeroed_vec(total);
    }
    received.resize(total, T::zeroed());
    if total > 0 {
        let places = parts(std::mem::take(received).into(), shares.iter().map(Share::len));
        let (mut filled, mut arriving) = (Vec::<BufferMut>::new(), Vec::new());
        for ((source, share), mut place) in Rank::all(shares.len()).zip(shares).zip(places) {
            match share {
                Share::Here(bytes) => {
                    place.copy_from_slice(bytes);
                    filled.push(place);
                }
                Share::Coming(_) => arriving.push(lane.receive(source, place)),
            }
        }
        filled.extend(in_turn(arriving).await?);
        *received = join(filled);
    }
    Ok(counts)
}
