//! Binding and connecting, on real sockets.

use std::os::unix::fs::PermissionsExt;

use sublet_sockets::{Error, Socket, Sockets};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

#[tokio::test]
async fn a_folder_and_an_abstract_name_both_carry_bytes_and_take_one_listener() {
    let folder = tempfile::tempdir().unwrap();
    for place in [folder.path().display().to_string(), format!("@sublet-test-{}", std::process::id())] {
        let sockets: Sockets = place.parse().unwrap();
        let listener = sockets.listen(Socket::Arena).unwrap();
        sockets.connect(Socket::Arena).await.unwrap().write_u8(7).await.unwrap();
        assert_eq!(listener.accept().await.read_u8().await.unwrap(), 7);
        assert!(matches!(sockets.listen(Socket::Arena), Err(Error::InUse(_))));
    }
}

#[tokio::test]
async fn a_new_folder_is_private_and_a_dead_process_s_socket_is_replaced() {
    let parent = tempfile::tempdir().unwrap();
    let folder = parent.path().join("sockets");
    let sockets: Sockets = folder.to_str().unwrap().parse().unwrap();
    drop(sockets.listen(Socket::Decoder).unwrap());
    assert_eq!(folder.metadata().unwrap().permissions().mode() & 0o777, 0o700);

    drop(std::os::unix::net::UnixListener::bind(folder.join("decoder")).unwrap());
    drop(sockets.listen(Socket::Decoder).unwrap());
    assert_eq!(folder.read_dir().unwrap().count(), 0);
}

#[tokio::test]
async fn the_longest_place_that_parses_can_be_bound() {
    let place = format!("{:x<99}", format!("@sublet-test-{}", std::process::id()));
    place.parse::<Sockets>().unwrap().listen(Socket::Encoder).unwrap();
    assert!(format!("{place}x").parse::<Sockets>().is_err());
}
