//! The arguments that all ranks must share, and saying how they differ.

use std::fmt::Debug;
use std::hash::{Hash, Hasher};

use serde::{Deserialize, Serialize};
use twox_hash::XxHash64;

use crate::comm::Rank;
use crate::error::{Error, Result};

/// The value of one argument.
pub(crate) trait Term: Debug + Sync {
    fn feed(&self, hasher: &mut XxHash64);
}

impl<T: Debug + Hash + Sync> Term for T {
    #[inline]
    fn feed(&self, hasher: &mut XxHash64) {
        self.hash(hasher);
    }
}

/// A hash of a call and its arguments. While these agree, the arguments need not be spelled out.
#[inline]
pub(super) fn digest(operation: &str, arguments: &[(&str, &dyn Term)]) -> u64 {
    let mut hasher = XxHash64::default();
    operation.hash(&mut hasher);
    arguments.iter().for_each(|(_, value)| value.feed(&mut hasher));
    hasher.finish()
}

/// How much of a value is sent along with its hash, to be shown in an error.
const SHOWN: usize = 200;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Terms(Vec<Shown>);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Shown {
    what: String,
    hash: u128,
    shown: String,
}

impl Terms {
    pub fn add(&mut self, what: &str, value: &str) {
        let hash = twox_hash::XxHash3_128::oneshot(value.as_bytes());
        let shown = if value.len() > SHOWN {
            format!("{}…", &value[..value.floor_char_boundary(SHOWN)])
        } else {
            value.into()
        };
        self.0.push(Shown { what: what.into(), hash, shown });
    }

    pub fn encode(&self) -> Vec<u8> {
        postcard::to_stdvec(self).expect("strings and numbers always encode")
    }

    /// Compares these, the terms of `rank`, with the encoded ones of `peer`.
    pub fn compare(&self, rank: Rank, peer: Rank, theirs: &[u8]) -> Result<()> {
        let theirs: Self = postcard::from_bytes(theirs).map_err(|_| {
            Error::Invalid(format!("rank {peer} runs another kind of operation under this name"))
        })?;
        let Some(Shown { what, .. }) = self
            .0
            .iter()
            .chain(&theirs.0)
            .find(|term| !(self.0.contains(term) && theirs.0.contains(term)))
        else {
            return Ok(());
        };
        let [ours, theirs] = [self, &theirs].map(|terms| {
            terms.0.iter().find(|term| term.what == *what).map_or("nothing", |term| &term.shown)
        });
        Err(Error::Invalid(format!(
            "ranks disagree on {what}: rank {rank} has {ours}, and rank {peer} has {theirs}"
        )))
    }
}
