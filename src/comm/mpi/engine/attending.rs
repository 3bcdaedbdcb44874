//! The background thread's turn at a communicator, and how long it may then pause.

use std::time::{Duration, Instant};

use super::{Engine, Phase, State, WATCH, WHILE_DRIVEN};

/// It pauses for this share of the time that MPI has been quiet, so it adds about 3% to any wait.
const PAUSE_SHARE: u32 = 32;

/// The first tests after a pause are slow anyway, on caches that have cooled.
const COLD_TESTS: u32 = 3;

/// A round that took this long has moved bytes, whichever communicator's test did the moving.
const LONG_ROUND: Duration = Duration::from_micros(100);

/// It keeps driving for at least this long after the last sign.
const MOMENTUM: Duration = Duration::from_micros(300);

impl State {
    /// Tests for a moment. MPI does not say that a transfer is advancing, and many transports move
    /// only a few fragments per test, so pausing would throttle them. But a test that copies a
    /// fragment takes several times as long as one that finds nothing to do.
    pub(super) fn bytes_are_flowing(&mut self) -> bool {
        let (start, before) = (Instant::now(), self.transfers.events);
        let (mut last, mut tests, mut long_tests) = (start, 0, 0);
        while (last - start < WATCH || tests < COLD_TESTS + 2) && self.transfers.events == before {
            self.transfers.step();
            let now = Instant::now();
            let took = now - std::mem::replace(&mut last, now);
            self.quickest_test = self.quickest_test.min(took);
            let usual = 3 * self.quickest_test
                + Duration::from_nanos(500)
                + self.transfers.idle_test_time();
            tests += 1;
            long_tests += u32::from(tests > COLD_TESTS && took > usual);
        }
        // One long test may be an interrupt.
        long_tests >= 2
    }
}

impl Engine {
    /// The background thread's turn. Gives how long it may pause, or `None` once closed.
    /// `last_round` is how long its last turn over all communicators took.
    pub fn attend(&self, last_round: Duration) -> Option<Duration> {
        while let Some(bulk) = self.with(|state| {
            let bulk = state.transfers.bulk.pop_front();
            state.copying = bulk.is_some();
            bulk
        }) {
            let started = bulk.start();
            self.with(|state| state.transfers.adopt(started));
        }
        self.with(|state| {
            if !matches!(state.phase, Phase::Open) {
                self.advance_close(state)?;
            } else if std::mem::take(&mut state.driven) {
                return Some(WHILE_DRIVEN);
            }
            state.spinner = None;
            let before = state.transfers.events;
            state.transfers.sweep();
            if state.transfers.is_moving() {
                let flowing = state.bytes_are_flowing() || last_round > LONG_ROUND;
                state.transfers.events += u64::from(flowing);
            } else if state.transfers.is_busy() || state.transfers.ledger.mailbox.patterns() > 0 {
                // A message that has arrived can need two tests to show.
                state.transfers.step();
            } else {
                // MPI may still hold bytes of sends that it has reported as complete.
                state.transfers.peek();
            }
            let quiet = state.quiet_for();
            let advancing = state.transfers.is_moving()
                && (quiet < self.spin.time.max(MOMENTUM) || Instant::now() < state.due);
            let more =
                state.transfers.events != before && state.transfers.ledger.mailbox.woken.is_empty();
            Some(if advancing || more {
                Duration::ZERO
            } else {
                (quiet / PAUSE_SHARE).max(Duration::from_micros(1))
            })
        })
    }
}
