//! `-U`.

use std::net::UdpSocket;
use std::time::Duration;

use crate::support::{PATHS, Server, Setup, check_memaslap_report, installed, noise};

struct UdpClient(UdpSocket);

impl UdpClient {
    fn connect(server: &mut Server) -> Self {
        let line = server.await_log("taking UDP requests on ");
        let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
        socket.connect(line.rsplit(' ').next().unwrap()).unwrap();
        socket.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
        Self(socket)
    }

    fn send(&self, id: u16, request: &[u8]) {
        self.0.send(&[&id.to_be_bytes()[..], &[0, 0, 0, 1, 0, 0], request].concat()).unwrap();
    }

    /// The next reply's id and bytes. Its framing is checked.
    fn reply(&self) -> (u16, Vec<u8>) {
        let (mut reply, mut datagram, mut first) = (Vec::new(), [0; 2000], None);
        let mut number = 0;
        loop {
            let len = self.0.recv(&mut datagram).unwrap();
            let fields =
                [0, 2, 4, 6].map(|at| u16::from_be_bytes([datagram[at], datagram[at + 1]]));
            let [id, _, count, _] = *first.get_or_insert(fields);
            assert_eq!(fields, [id, number, count, 0]);
            reply.extend(&datagram[8..len]);
            number += 1;
            if number == count {
                assert!((9..=1400).contains(&len));
                return (id, reply);
            }
            assert_eq!(len, 1400);
        }
    }

    fn ask(&self, id: u16, request: &[u8]) -> Vec<u8> {
        self.send(id, request);
        let (answered, reply) = self.reply();
        assert_eq!(answered, id);
        reply
    }
}

#[test]
fn replies_of_any_length_are_framed() {
    for paths in PATHS {
        let mut server = Server::fresh(&format!("-U -1 {paths}"));
        let udp = UdpClient::connect(&mut server);
        // With 1,369 bytes the reply fills one datagram exactly.
        for len in [0, 1368, 1369, 1370, 20_000, 60_000] {
            let block = [format!(" {len}\r\n").as_bytes(), &noise(1, len), b"\r\n"].concat();
            assert_eq!(udp.ask(0xfffe, &[b"set k 0 0", &block[..]].concat()), b"STORED\r\n");
            server.client().settle();
            assert!(udp.ask(258, b"get k\r\n") == [b"VALUE k 0", &block[..], b"END\r\n"].concat());
        }
        server.stop();
    }
}

#[test]
fn what_is_no_request_is_not_answered_and_harms_no_other() {
    for paths in PATHS {
        let setup = Setup::new();
        let flags = format!("--device store:64M -p 0 -U -1 -t 1 {paths}");
        let mut server = Server::launch(setup.command(&flags));
        let udp = UdpClient::connect(&mut server);
        for id in 0..100 {
            for datagram in [&b""[..], b"short", b"\0\0\0\0\0\x02\0\0get k\r\n"] {
                udp.0.send(datagram).unwrap();
            }
            for request in ["", "get k", "set k 0 0 5\r\nab", "quit\r\n", "delete k noreply\r\n"] {
                udp.send(u16::MAX, request.as_bytes());
            }
            assert_eq!(udp.ask(id, b"get k\r\n"), b"END\r\n");
        }
    }
}

#[test]
fn more_requests_than_may_be_in_flight_are_all_answered() {
    for paths in PATHS {
        let mut server = Server::fresh(&format!("-U -1 -t 1 -c 1 {paths}"));
        let (udp, mut tcp) = (UdpClient::connect(&mut server), server.client());
        tcp.set("n", b"0");
        (0..150).for_each(|id| udp.send(id, b"incr n 1\r\n"));
        let mut ids: Vec<_> = (0..150).map(|_| udp.reply().0).collect();
        ids.sort_unstable();
        assert!(ids.into_iter().eq(0..150));
        assert_eq!(tcp.get("n").unwrap(), b"150");
        assert_eq!(tcp.stat("curr_connections"), 1);
    }
}

#[test]
fn a_reply_past_the_limit_becomes_an_error() {
    for paths in PATHS {
        let mut server = Server::fresh(&format!("-U -1 {paths}"));
        let udp = UdpClient::connect(&mut server);
        server.client().set("k", &noise(1, 1_000_000));
        for id in 0..10 {
            let reply = udp.ask(id, format!("get{}\r\n", " k".repeat(1000)).as_bytes());
            assert!(reply.starts_with(b"SERVER_ERROR no room"));
        }
        assert_eq!(udp.ask(10, b"get other\r\n"), b"END\r\n");
        server.check_peak_memory(64);
    }
}

#[test]
fn a_killed_servers_port_can_be_taken_at_once_but_not_a_live_ones() {
    let setup = Setup::new();
    let mut server = setup.start("--device store:64M -U -1 --durability always");
    let udp = UdpClient::connect(&mut server);
    let port = udp.0.peer_addr().unwrap().port();
    assert_eq!(udp.ask(1, b"set k 0 0 1\r\na\r\n"), b"STORED\r\n");
    server.kill();
    // Without -p, TCP takes the same number.
    let server = Server::spawn(setup.command(&format!("--device store -U {port}")));
    assert_eq!(server.address().port(), port);
    assert_eq!(udp.ask(2, b"get k\r\n"), b"VALUE k 0 1\r\na\r\nEND\r\n");
    assert!(setup.refusal(&format!("-p 0 -U {port}")).contains("change -l or -U"));
}

#[test]
fn the_binary_protocol_is_spoken_too() {
    let mut server = Server::fresh("-U -1");
    let no_op = |magic: u8| [&[magic, 0x0a][..], &[0; 22]].concat();
    assert_eq!(UdpClient::connect(&mut server).ask(1, &no_op(0x80)), no_op(0x81));
}

#[test]
fn udp_is_off_unless_asked_for() {
    let server = Server::fresh("");
    server.client().set("k", b"value");
    assert!(UdpSocket::bind(server.address()).is_ok());
}

#[test]
fn memaslap_verifies_over_udp() {
    for paths in PATHS {
        let Some(mut memaslap) = installed("memcaslap") else { return };
        let server = Server::fresh(&format!("-U -1 {paths}"));
        server.client().set("k", b"value");
        memaslap.args(["-s", &server.address().to_string()]);
        // A multiget's reply takes several datagrams.
        let output =
            memaslap.args("-U -T 1 -c 8 -d 4 -v 1.0 -x 20000".split(' ')).output().unwrap();
        let report = String::from_utf8_lossy(&output.stdout);
        assert!(output.status.success() && report.contains("udp_timeout: 0"), "{report}");
        check_memaslap_report(&report);
    }
}
