//! Adasum: combining gradients so that orthogonal ones add up, and parallel ones average.
//!
//! Two vectors give (1 − a·b / 2‖a‖²) a + (1 − a·b / 2‖b‖²) b, for each tensor on its own. Ranks
//! combine as a balanced tree, ((0, 1), (2, 3)). With a rank count that is r more than a power of
//! two, the first 2r ranks first combine in pairs: six ranks give (((0, 1), (2, 3)), (4, 5)).
//!
//! ```
//! use rankwire::adasum::Adasum;
//! use rankwire::collective::Group;
//!
//! rankwire::run(|comm| async move {
//!     let mut group = Group::new(&comm, "gradients").await?;
//!     let (mut weights, mut biases) = (vec![0.25_f32; 4096], vec![-1.0; 64]);
//!     Adasum::new().reduce(&mut group, [("weights", &mut weights), ("biases", &mut biases)]).await?;
//!     assert_eq!(biases[0], -1.0);
//!     Ok(())
//! })
//! ```

mod chunks;
mod halving;
mod pair;

use std::any::type_name;

use futures::future::try_join_all;
use tracing::Instrument;

use self::halving::Halving;
use crate::collective::{Call, Float, Group, Lendable, Term, Tree, download, upload};
use crate::comm::Communicator;
use crate::error::Result;
use crate::job::Comm;
use crate::memory::DeviceBuffer;

/// The settings of an Adasum. Ranks must agree on them.
#[derive(Clone, Copy, Debug)]
pub struct Adasum {
    chunk_bytes: usize,
    hierarchical: bool,
}

impl Default for Adasum {
    fn default() -> Self {
        Self::new()
    }
}

impl Adasum {
    /// The least that [`chunk_bytes`](Self::chunk_bytes) takes.
    pub const MIN_CHUNK_BYTES: usize = 64;

    /// Over all ranks alike, in chunks of 1 MiB.
    pub fn new() -> Self {
        Self { chunk_bytes: 1 << 20, hierarchical: false }
    }

    /// The most that travels as one message. A few chunks should fit a core's cache. The size
    /// decides the order of the sums, and so can change the result's last bits.
    #[must_use]
    pub fn chunk_bytes(self, chunk_bytes: usize) -> Self {
        Self { chunk_bytes, ..self }
    }

    /// Whether to take the mean within each node first, and then the Adasum of the nodes.
    #[must_use]
    pub fn hierarchical(self, hierarchical: bool) -> Self {
        Self { hierarchical, ..self }
    }

    /// Replaces each named tensor by its Adasum over all ranks. Every rank gets the same bits. An
    /// infinity or a NaN on any rank leaves that value not finite on all ranks. It can spread through
    /// its tensor, but to no other.
    ///
    /// # Errors
    ///
    /// See [`Group`], for cancel safety too. Ranks must agree on the type, and on the tensors'
    /// names and lengths. Their order matters only among equal names.
    pub fn reduce<'a, T: Float, N: AsRef<str>>(
        &self,
        group: &'a mut Group,
        tensors: impl IntoIterator<Item = (N, &'a mut Vec<T>)>,
    ) -> impl Future<Output = Result<()>> + Send + 'a {
        let (names, tensors) =
            tensors.into_iter().map(|(name, values)| (name.as_ref().into(), values as _)).unzip();
        let adasum = *self;
        async move {
            let comm = group.comm().clone();
            adasum.run::<T>(&comm, group.call("adasum")?, names, tensors).await
        }
    }

    /// Like [`reduce`](Self::reduce), for tensors on a GPU. They go through pinned host memory.
    ///
    /// # Errors
    ///
    /// As for `reduce`, or if the GPU fails.
    pub fn reduce_device<'a, T: Float, N: AsRef<str>>(
        &self,
        group: &'a mut Group,
        tensors: impl IntoIterator<Item = (N, &'a mut DeviceBuffer<T>)>,
    ) -> impl Future<Output = Result<()>> + Send + 'a {
        let (names, tensors): (_, Vec<_>) =
            tensors.into_iter().map(|(name, values)| (name.as_ref().into(), values)).unzip();
        let adasum = *self;
        async move {
            let (comm, call) = (group.comm().clone(), group.call("adasum")?);
            let downloads: Vec<_> =
                tensors.iter().map(|tensor| download(call.lane(), tensor)).collect();
            let mut copies = try_join_all(downloads).await?;
            let lent = copies.iter_mut().map(|copy| copy as _).collect();
            adasum.run::<T>(&comm, call, names, lent).await?;
            tensors.into_iter().zip(copies).try_for_each(|(tensor, copy)| upload(tensor, copy))
        }
    }

    async fn run<T: Float>(
        self,
        comm: &Comm,
        mut call: Call<'_>,
        names: Vec<String>,
        tensors: Vec<&mut dyn Lendable>,
    ) -> Result<()> {
        // A hash map gives them in another order on each rank.
        let mut named: Vec<_> = names.into_iter().zip(tensors).collect();
        named.sort_by(|a, b| a.0.cmp(&b.0));
        let (names, mut tensors): (Vec<_>, Vec<_>) = named.into_iter().unzip();
        let by_node =
            self.hierarchical.then(|| Tree::by_node(comm.rank(), comm.size(), comm.topology()));
        let span = tracing::debug_span!("adasum", rank = %comm.rank(), tensors = names.len());

        let (type_name, lens): (_, Vec<_>) = (
            type_name::<T>(),
            tensors.iter_mut().map(|values| values.bytes().len() / size_of::<T>()).collect(),
        );
        let whats: Vec<_> = names.iter().map(|name| format!("the length of `{name}`")).collect();
        let mut terms: Vec<(&str, &dyn Term)> = vec![
            ("the type", &type_name),
            ("the chunk size", &self.chunk_bytes),
            ("being hierarchical", &self.hierarchical),
        ];
        terms.extend(whats.iter().zip(&lens).map(|(what, len)| (&what[..], len as &dyn Term)));
        terms.push(("the tensors", &names));
        call.agree(self.check().map(|()| &terms[..])).await?;

        let tree = by_node.as_ref().unwrap_or(call.tree);
        if !tree.steps.is_empty() {
            let chunks = chunks::gather(
                &mut call,
                &mut tensors,
                size_of::<T>(),
                self.chunk_bytes,
                tree.width,
            )?;
            let halving = Halving::<T>::new(&call, &names);
            chunks::scatter(halving.run(tree, chunks).instrument(span).await?, &mut tensors);
        }
        call.finish();
        Ok(())
    }

    fn check(&self) -> Result<(), String> {
        let (size, least) = (self.chunk_bytes, Self::MIN_CHUNK_BYTES);
        if size >= least {
            Ok(())
        } else {
            Err(format!("the chunk size is {size} bytes, and must be at least {least}"))
        }
    }
}
