//! Passing a file descriptor, with a few bytes, to the other end of a socket.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};

use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags,
};
use tokio::io::{AsyncReadExt, AsyncWriteExt, Interest};
use tokio::net::UnixStream;

/// Sends `message`, which must not be empty, with a copy of `descriptor`.
pub async fn send_descriptor(stream: &mut UnixStream, message: &[u8], descriptor: BorrowedFd<'_>) -> io::Result<()> {
    let send = || {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        let descriptors = [descriptor];
        control.push(SendAncillaryMessage::ScmRights(&descriptors));
        Ok(rustix::net::sendmsg(&*stream, &[IoSlice::new(message)], &mut control, SendFlags::NOSIGNAL)?)
    };
    let sent = stream.async_io(Interest::WRITABLE, send).await?;
    stream.write_all(&message[sent..]).await
}

/// Fills `message` with what [`send_descriptor`] sent, and returns the descriptor.
pub async fn receive_descriptor(stream: &mut UnixStream, message: &mut [u8]) -> io::Result<OwnedFd> {
    let receive = || {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let got =
            rustix::net::recvmsg(&*stream, &mut [IoSliceMut::new(message)], &mut control, RecvFlags::CMSG_CLOEXEC)?;
        let descriptor = control.drain().find_map(|item| match item {
            RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
            _ => None,
        });
        Ok((got.bytes, descriptor))
    };
    let (received, descriptor) = stream.async_io(Interest::READABLE, receive).await?;
    let descriptor = descriptor.ok_or_else(|| io::Error::other("the other end sent no file descriptor"))?;
    stream.read_exact(&mut message[received..]).await?;
    Ok(descriptor)
}
