//! The arguments that all ranks must share. Each rank sends its own ahead of its first chunk.

use serde::{Deserialize, Serialize};

use crate::comm::Rank;
use crate::error::{Error, Result};

/// How much of a value is sent along with its hash, to be shown in an error.
const SHOWN: usize = 200;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Terms(Vec<Term>);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Term {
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
        self.0.push(Term { what: what.into(), hash, shown });
    }

    pub fn encode(&self) -> Vec<u8> {
        postcard::to_stdvec(self).expect("strings and numbers always encode")
    }

    /// Compares these, the terms of `rank`, with the encoded ones of `peer`.
    pub fn compare(&self, rank: Rank, peer: Rank, theirs: &[u8]) -> Result<()> {
        let theirs: Self = postcard::from_bytes(theirs).map_err(|_| {
            Error::Invalid(format!("rank {peer} runs another kind of operation under this name"))
        })?;
        let Some(Term { what, .. }) = self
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
