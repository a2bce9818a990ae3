//! The container, as its files set it up.

use std::net::Ipv4Addr;
use std::process::Command;

use serde_json::Value;
use windrow_engine::parse_size;

use crate::support::{
    Admin, Client, Image, Server, TREE, eventually, in_private_network, output_of, python,
    without_io_uring,
};

/// An address that only a server which listens on all of them has.
const ELSEWHERE: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 2);

#[test]
fn the_image_serves_with_the_official_images_arguments_from_one_volume() {
    in_container(|image| {
        let chart = ["memcached", "-m 96", "--extended=modern,track_sizes", "-I 5m", "-u 11211"];
        let ways = [
            (image.run(&[]), 64),
            (image.run(&["-m", "72"]), 72),
            (image.run(&["--memory-limit=80", "-u", "memcache"]), 80),
            (image.run(&["memcached", "-m", "88"]), 88),
            (image.run_without_entrypoint(&chart), 96),
        ];
        let mut last = None;
        for (command, limit_mib) in ways {
            let (server, mut client) = serve(command, image, image.port());
            assert_eq!(client.stat("memory_limit_bytes"), limit_mib << 20);
            assert_eq!(client.get("last"), last);
            client.set("last", last.insert(limit_mib.to_string().into_bytes()));
            // The signal goes to the container's first process.
            server.stop();
        }
        let store = format!("{}/{}.windrow", image.volume(), image.port());
        assert!(image.path(&store).is_file());
        output_of(&mut image.run(&["windrow", "check", "--device", &store]));
    });
}

#[test]
fn an_address_among_the_arguments_replaces_the_images() {
    in_container(|image| {
        let server = Server::spawn(image.run(&["-l", "127.0.0.1"]));
        server.client().set("k", b"value");
        assert!(std::net::TcpStream::connect((ELSEWHERE, image.port())).is_err());
    });
}

#[test]
fn the_image_runs_other_commands_as_they_are_given() {
    let image = Image::new();
    let output = image.run(&["sh", "-c", "echo \"$1\"; exit 7", "sh", "a  *"]).output().unwrap();
    assert_eq!((output.status.code(), &*output.stdout), (Some(7), &b"a  *\n"[..]));
}

#[test]
fn the_stateful_sets_pod_passes_its_probes_and_keeps_its_items_through_a_kill() {
    in_container(|image| {
        let Some([service, set, map]) = manifests() else { return };
        let pod = &set["spec"]["template"]["spec"];
        let container = &pod["containers"][0];
        assert_eq!(pod["securityContext"]["runAsUser"], image.user().0);
        assert_eq!(container["volumeMounts"][0]["mountPath"], image.volume());

        let list = flag(container, "--cluster");
        let (folder, name) = list.rsplit_once('/').unwrap();
        assert_eq!(container["volumeMounts"][1]["mountPath"], folder);
        assert_eq!(pod["volumes"][0]["configMap"]["name"], map["metadata"]["name"]);
        let nodes = map["data"][name].as_str().unwrap();
        assert_eq!(set["spec"]["replicas"], nodes.lines().count());
        let nodes = nodes.replace("windrow-", "127.0.1.").replace(".windrow", "");
        std::fs::write(image.path(name), nodes).unwrap();

        // Only the store's size and the list's place are changed.
        let size = flag(container, "--device").rsplit_once(':').unwrap().1;
        let arguments: Vec<_> =
            arguments(container).map(|it| it.replace(size, "64M").replace(list, name)).collect();
        let arguments: Vec<_> = arguments.iter().map(String::as_str).collect();
        let port = port_named(container, &service["spec"]["ports"][0]["targetPort"]);
        for held in [None, Some(b"value".to_vec())] {
            let (server, mut client) = serve(image.run(&arguments), image, port);
            for probe in ["startupProbe", "readinessProbe", "livenessProbe"] {
                let get = &container[probe]["httpGet"];
                let port = port_named(container, &get["port"]);
                let admin = Admin { url: format!("http://{ELSEWHERE}:{port}") };
                let request = format!("GET {}", get["path"].as_str().unwrap());
                eventually(probe, || admin.request(&request, None, "").0 == 200);
            }
            eventually("the pod has caught up", || client.stat("catch_up_hiding") == 0);
            assert_eq!(client.get("k"), held);
            client.set("k", b"value");
            server.kill();
        }
    });
}

#[test]
fn the_stateful_sets_resources_fit_its_arguments() {
    let Some([_, set, _]) = manifests() else { return };
    let container = &set["spec"]["template"]["spec"]["containers"][0];
    let bytes =
        |size: &Value| parse_size(size.as_str().unwrap().strip_suffix('i').unwrap()).unwrap();
    let number = |name| flag(container, name).parse::<u64>().unwrap();
    let limits = &container["resources"]["limits"];
    assert!(bytes(&limits["memory"]) >= (number("--memory-limit") << 20) * 11 / 10);
    assert_eq!(limits["cpu"], number("--threads"));
    let claim = &set["spec"]["volumeClaimTemplates"][0]["spec"]["resources"]["requests"]["storage"];
    let store = flag(container, "--device").rsplit_once(':').unwrap().1;
    assert!(parse_size(store).unwrap() <= bytes(claim) / 10 * 9);
}

fn in_container(body: impl FnOnce(&Image) + Send) {
    in_private_network(|| without_io_uring(|| body(&Image::new())));
}

/// Starts a server, and checks that it is confined and can be reached at any address.
fn serve(command: Command, image: &Image, port: u16) -> (Server, Client) {
    let server = Server::spawn(command);
    let mut client = Client::connect((ELSEWHERE, port).into());
    let stats = client.stats();
    assert_eq!((&*stats["io_backend"], &*stats["net_backend"]), ("aio", "epoll"));
    assert_eq!(stats["pid"], server.pid().to_string());
    let own = rustix::process::geteuid();
    let user = if own.is_root() { image.user().0 } else { own.as_raw() };
    let status = std::fs::read_to_string(format!("/proc/{}/status", server.pid())).unwrap();
    assert!(status.contains(&format!("Uid:\t{user}\t{user}\t")), "{status}");
    assert!(status.contains("CapEff:\t0000000000000000"), "{status}");
    (server, client)
}

/// The Service, the StatefulSet and the ConfigMap. None if the test is skipped for want of a YAML parser.
fn manifests() -> Option<[Value; 3]> {
    let mut convert = python("yaml", "yaml_to_json.py")?;
    let json = output_of(convert.arg(format!("{TREE}/deploy/kubernetes.yaml")));
    Some(serde_json::from_str(&json).unwrap())
}

fn arguments(container: &Value) -> impl Iterator<Item = &str> {
    container["args"].as_array().unwrap().iter().map(|argument| argument.as_str().unwrap())
}

fn flag<'a>(container: &'a Value, name: &str) -> &'a str {
    let value = |argument: &'a str| argument.strip_prefix(name)?.strip_prefix('=');
    arguments(container).find_map(value).unwrap_or_else(|| panic!("{name} is not given"))
}

fn port_named(container: &Value, name: &Value) -> u16 {
    let port = container["ports"].as_array().unwrap().iter().find(|port| port["name"] == *name);
    port.unwrap()["containerPort"].as_u64().unwrap().try_into().unwrap()
}
