//! A stand-in for the container image, laid out and run as the Dockerfile says.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, chown, symlink};
use std::path::PathBuf;
use std::process::Command;

use windrow_testkit::tool;

use super::{Setup, TREE, WINDROW};

/// Its files are in a folder, which is the working one of what it runs. Paths into it are relative,
/// as the image's user may have no right to the folders above.
pub struct Image {
    root: Setup,
    /// The instructions of the last stage, each with the rest of its line.
    instructions: Vec<(String, String)>,
}

impl Image {
    pub fn new() -> Self {
        let text = fs::read_to_string(format!("{TREE}/Dockerfile")).unwrap().replace("\\\n", "");
        let last_stage = text.rsplit_once("\nFROM ").unwrap().1.lines().skip(1);
        let instructions = last_stage
            .filter_map(|line| line.split_once(' ').filter(|_| !line.starts_with('#')))
            .map(|(name, rest)| (name.to_owned(), rest.to_owned()));
        let image = Self { root: Setup::new(), instructions: instructions.collect() };
        image.lay_out();
        image
    }

    /// The user and the group.
    pub fn user(&self) -> (u32, u32) {
        let (user, group) = self.only("USER").split_once(':').unwrap();
        (user.parse().unwrap(), group.parse().unwrap())
    }

    pub fn port(&self) -> u16 {
        self.only("EXPOSE").parse().unwrap()
    }

    pub fn volume(&self) -> String {
        self.list("VOLUME").remove(0)
    }

    /// Where a path of the image is on this host.
    pub fn path(&self, inside: &str) -> PathBuf {
        self.root.path(inside.trim_start_matches('/'))
    }

    /// As `docker run IMAGE ARGUMENTS`.
    pub fn run(&self, arguments: &[&str]) -> Command {
        let mut words = self.list("ENTRYPOINT");
        match arguments {
            [] => words.extend(self.list("CMD")),
            _ => words.extend(arguments.iter().map(|&argument| argument.to_owned())),
        }
        self.run_without_entrypoint(&words)
    }

    /// As a pod with a `command`. It has no capabilities, and from root it becomes the image's user.
    pub fn run_without_entrypoint(&self, words: &[impl AsRef<str>]) -> Command {
        let mut command = Command::new(tool("setpriv").expect("util-linux has setpriv"));
        command.args(["--no-new-privs", "--inh-caps=-all", "--ambient-caps=-all"]);
        if rustix::process::geteuid().is_root() {
            let (user, group) = self.user();
            command.args([format!("--reuid={user}"), format!("--regid={group}")]);
            command.args(["--clear-groups", "--bounding-set=-all"]);
        }
        let volume = self.volume();
        let relative = |word: &str| word.replace(&volume, &format!(".{volume}"));
        // `env` searches the path as the user, where setpriv would still have its capabilities.
        command.arg("/usr/bin/env").args(words.iter().map(|word| relative(word.as_ref())));
        command.current_dir(self.path("/")).env_clear();
        command.env("PATH", "./usr/local/bin:/usr/bin:/bin");
        for (name, value) in self.all("ENV").map(|pair| pair.split_once('=').unwrap()) {
            command.env(name, relative(value));
        }
        command
    }

    /// Makes the copies, the links and the volume.
    fn lay_out(&self) {
        let folder = |inside: &str| fs::create_dir_all(self.path(inside)).unwrap();
        for copy in self.all("COPY") {
            let (source, target) = copy.rsplit_once(' ').unwrap();
            folder(target.rsplit_once('/').unwrap().0);
            let is_built = source.starts_with("--from=");
            let source = if is_built { WINDROW.to_owned() } else { format!("{TREE}/{source}") };
            fs::copy(source, self.path(target)).unwrap();
        }
        let commands = self.all("RUN").flat_map(|commands| commands.split("&&"));
        for link in commands.filter_map(|command| command.trim().strip_prefix("ln -s ")) {
            let (original, name) = link.split_once(' ').unwrap();
            symlink(original, self.path(name)).unwrap();
        }
        folder(&self.volume());
        fs::set_permissions(self.path("/"), Permissions::from_mode(0o755)).unwrap();
        if rustix::process::geteuid().is_root() {
            chown(self.path(&self.volume()), Some(self.user().0), None).unwrap();
        }
    }

    fn all(&self, instruction: &str) -> impl Iterator<Item = &str> {
        self.instructions
            .iter()
            .filter(move |(name, _)| name == instruction)
            .map(|(_, rest)| &**rest)
    }

    fn only(&self, instruction: &str) -> &str {
        self.all(instruction).last().unwrap_or_else(|| panic!("the image has no {instruction}"))
    }

    fn list(&self, instruction: &str) -> Vec<String> {
        serde_json::from_str(self.only(instruction)).unwrap()
    }
}
