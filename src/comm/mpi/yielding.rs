//! Keeps Open MPI from giving the core away inside our tests.
//!
//! With more ranks than cores, Open MPI calls `sched_yield` in every test that finds nothing. That
//! suits a blocking call. But ours are made between pieces of useful work, and under a lock, and we
//! park by ourselves when there is none. The switch is one for the process and only a hint, so it is
//! turned off just around our calls, and other threads' blocking calls go on yielding.

use std::sync::OnceLock;

/// `opal_progress_set_yield_when_idle`, which gives the former setting.
type Switch = unsafe extern "C" fn(bool) -> bool;

/// Set if this is an Open MPI that yields.
static SWITCH: OnceLock<Switch> = OnceLock::new();

/// Call it once MPI is initialised.
pub(super) fn detect() {
    // SAFETY: the name is a C string. Open MPI 4 and 5 declare the function so, and it only sets a
    // flag.
    unsafe {
        let symbol = libc::dlsym(libc::RTLD_DEFAULT, c"opal_progress_set_yield_when_idle".as_ptr());
        if let Some(switch) = std::mem::transmute::<*mut libc::c_void, Option<Switch>>(symbol)
            && switch(false)
        {
            switch(true);
            SWITCH.get_or_init(|| switch);
        }
    }
}

#[inline]
pub(super) fn without_yield<R>(test: impl FnOnce() -> R) -> R {
    // SAFETY: as in `detect`.
    let set = |yields| SWITCH.get().map(|switch| unsafe { switch(yields) });
    set(false);
    let result = test();
    set(true);
    result
}
