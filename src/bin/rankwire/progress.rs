//! The progress bar.

use std::convert::Infallible;
use std::fs::File;
use std::io::IsTerminal;
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::time::Duration;

use indicatif::{HumanCount, ProgressBar, ProgressDrawTarget, ProgressFinish, ProgressStyle};
use rankwire::comm::Launcher;
use rankwire::dataset::Control;

/// Draws the bar, if `wanted` and the user would see it, until it is dropped.
pub async fn show(control: &Control, wanted: bool) -> Infallible {
    if !(wanted && user_has_terminal()) {
        return std::future::pending().await;
    }
    let style = ProgressStyle::with_template("{prefix:8} {bar:30} {percent:>3}% {msg}")
        .expect("the template is valid");
    let target = ProgressDrawTarget::term_like(Box::new(console::Term::buffered_stderr()));
    let bar = ProgressBar::with_draw_target(None, target)
        .with_style(style)
        .with_finish(ProgressFinish::AndClear);
    loop {
        tokio::time::sleep(Duration::from_millis(100)).await;
        let progress = control.progress();
        let (phase, done) = if progress.written > 0 {
            ("writing", progress.written)
        } else {
            ("reading", progress.read)
        };
        bar.set_length((2 * progress.rows).max(1));
        bar.set_position(if progress.written > 0 { progress.rows + done } else { done });
        bar.set_prefix(if progress.rows > 0 { phase } else { "listing" });
        bar.set_message(format!("{} of {} rows", HumanCount(done), HumanCount(progress.rows)));
    }
}

/// A launcher gives its ranks pipes or terminals of its own, so it is its standard error that counts.
fn user_has_terminal() -> bool {
    let Some(launcher) = Launcher::detect() else { return std::io::stderr().is_terminal() };
    let Some(process) = launcher.process() else { return false };
    let path = format!("/proc/{process}/fd/2");
    let is_device =
        std::fs::metadata(&path).is_ok_and(|metadata| metadata.file_type().is_char_device());
    is_device
        && File::options()
            .write(true)
            .custom_flags(libc::O_NOCTTY)
            .open(path)
            .is_ok_and(|stderr| stderr.is_terminal())
}
