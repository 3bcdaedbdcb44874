//! What the library says through `tracing`.

use std::io::{Read, Seek};
use std::sync::Arc;
use std::time::Duration;

use libtest_mimic::{Failed, Trial};
use rankwire::adasum::Adasum;
use rankwire::collective::Group;
use rankwire::comm::LocalCommunicator;
use rankwire::{Comm, Communicator, Config, Rank, Tag};
use tokio::time::sleep;
use tracing_subscriber::fmt::format::FmtSpan;

use crate::suite::{Case, Outcome, paused};

async fn hang(comm: Comm) -> Outcome {
    let (sender, mut receiver) = comm.channel("orders")?;
    let mut group = Group::new(&comm, "steps").await?;
    if comm.rank() == Rank(1) {
        sleep(Duration::from_secs(100)).await;
        return Ok(sender.finish()?);
    }
    sender.finish()?;
    let stuck = async {
        tokio::join!(
            comm.recv_from(Rank(1), Tag(7)),
            comm.send(Rank(1), Tag(8), vec![0_u8; 1 << 20].into()),
            receiver.recv(),
            group.barrier()
        )
    };
    assert!(tokio::time::timeout(Duration::from_secs(50), stuck).await.is_err());
    Ok(())
}

async fn combine(comm: Comm) -> Outcome {
    let tensors = [("weights", &mut vec![1.0_f32; 50_000]), ("bias", &mut vec![1.0; 3])];
    Ok(Adasum::new().reduce(&mut Group::new(&comm, "gradients").await?, tensors).await?)
}

/// The events and new spans of two ranks.
fn log_of(case: Case) -> Result<String, Failed> {
    let file = Arc::new(tempfile::tempfile()?);
    let subscriber = tracing_subscriber::fmt()
        .with_max_level(tracing::Level::DEBUG)
        .with_span_events(FmtSpan::NEW);
    let subscriber = subscriber.with_ansi(false).with_writer(Arc::clone(&file)).finish();
    let mut config = Config::default();
    config.long_wait = Duration::from_secs(5);
    // With one subscriber, `tracing` would cache whatever another test's thread has, which is none.
    let _second = tracing::Dispatch::new(tracing_subscriber::registry());
    tracing::subscriber::with_default(subscriber, || {
        case.on_all(&paused(), LocalCommunicator::world(2, &config), &config)
    })?;
    let mut log = String::new();
    (&*file).rewind().and_then(|()| (&*file).read_to_string(&mut log))?;
    Ok(log)
}

pub fn trials() -> [Trial; 2] {
    let long_wait = Trial::test("logs::a_long_wait_is_logged_once", || {
        let log = log_of(Case { module: "logs", name: "hang", run: |comm| Box::pin(hang(comm)) })?;
        for line in [
            r#""receive" peer=1 tag=7"#,
            r#""send" peer=1 tag=8"#,
            r#"name="orders" peers=[1]"#,
            r#""barrier" name="steps" peer=1"#,
            r#"rank=0 operation="shutdown""#,
        ] {
            assert_eq!(log.matches(line).count(), 1, "{line} in {log}");
        }
        Ok(())
    });
    let phases = Trial::test("logs::each_phase_of_adasum_names_its_tensor", || {
        let log =
            log_of(Case { module: "logs", name: "combine", run: |comm| Box::pin(combine(comm)) })?;
        for phase in ["send", "receive", "products", "combine"] {
            assert!(
                ["weights", "bias"]
                    .iter()
                    .all(|name| log.contains(&format!("{phase}{{tensor=\"{name}\"}}"))),
                "{log}"
            );
        }
        assert!(log.contains(r#"sum products{tensor="bias, weights"}"#), "{log}");
        Ok(())
    });
    [long_wait, phases]
}
