//! A guest's whole file system, gathered from the host's files.

use std::fs::File;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

pub(crate) struct Initramfs {
    root: PathBuf,
}

impl Initramfs {
    /// Gathers the files in the folder `root`.
    pub fn new(root: PathBuf) -> Self {
        Self { root }
    }

    pub fn copy(&self, from: &Path, to: &Path) {
        if let Err(cause) = std::fs::copy(from, self.place(to)) {
            panic!("cannot copy {} into the guest: {cause}", from.display());
        }
    }

    /// Puts a program in `/bin`, and its shared libraries where the host has them.
    pub fn program(&self, program: &Path) {
        self.copy(program, &Path::new("/bin").join(program.file_name().expect("a program")));
        let listing = Command::new("ldd").arg(program).output().expect("ldd runs").stdout;
        let listing = String::from_utf8_lossy(&listing);
        for library in listing.split_whitespace().filter(|word| word.starts_with('/')) {
            self.copy(Path::new(library), Path::new(library));
        }
    }

    pub fn script(&self, to: &str, text: &str) {
        let path = self.place(Path::new(to));
        std::fs::write(&path, text).expect("a script");
        std::fs::set_permissions(path, PermissionsExt::from_mode(0o755)).expect("a script");
    }

    pub fn pack(self, busybox: &Path, archive: &Path) {
        let output = Command::new(busybox)
            .args(["sh", "-c", r#""$0" find . | "$0" cpio -o -H newc"#])
            .arg(busybox)
            .current_dir(&self.root)
            .stdout(File::create(archive).expect("an archive"))
            .output()
            .expect("busybox runs");
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    }

    /// Where a path of the guest's lies on the host, with its folder made.
    fn place(&self, path: &Path) -> PathBuf {
        let place = self.root.join(path.strip_prefix("/").expect("an absolute path"));
        std::fs::create_dir_all(place.parent().expect("a folder")).expect("a folder");
        place
    }
}
