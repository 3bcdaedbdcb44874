//! Connections between tasks on different ranks, for tokio services under a launcher.
//!
//! ```
//! use rankwire::Communicator;
//!
//! rankwire::run(|comm| async move {
//!     let mut listener = comm.listen("echo")?;
//!     tokio::spawn(async move {
//!         while let Ok(mut connection) = listener.accept().await {
//!             tokio::spawn(async move {
//!                 while let Some(message) = connection.recv().await? {
//!                     connection.send(message).await?;
//!                 }
//!                 connection.finish()
//!             });
//!         }
//!     });
//!
//!     let mut connection = comm.connect(comm.rank(), "echo").await?;
//!     connection.send("ping").await?;
//!     assert_eq!(&connection.recv().await?.unwrap()[..], b"ping");
//!     Ok(())
//! })
//! ```

mod bytes;
mod connection;
mod halves;
mod listener;
mod shutdown;
mod typed;

pub use bytes::ByteStream;
pub use connection::Connection;
pub use halves::{RecvHalf, SendHalf};
pub use listener::Listener;
pub use shutdown::{Ending, Shutdown};
pub use typed::TypedConnection;
