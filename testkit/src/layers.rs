//! Checks that a crate's top-level modules import only downwards, so that they form no cycle.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use proc_macro2::{Delimiter, TokenStream, TokenTree};

const MAX_LOOSE_FILES: usize = 8;
const CRATE_ROOTS: [&str; 2] = ["lib.rs", "main.rs"];

/// Checks the crate whose `src` folder is `source`. `layers` are its top-level modules, lowest
/// first.
///
/// The crate's root file is above every layer: it may name any of them, and none may use what it
/// defines or re-exports. Unit tests and macros count as code. Comments and strings do not.
///
/// # Panics
///
/// With a list of every violation: a module that names a higher one, a top-level module that is
/// not in `layers`, a layer that does not exist, or more than eight files beside the root file.
pub fn check_layers(source: &Path, layers: &[&str]) {
    let violations = violations(source, layers);
    assert!(
        violations.is_empty(),
        "{} breaks its layers:\n{}",
        source.display(),
        violations.join("\n")
    );
}

fn violations(source: &Path, layers: &[&str]) -> Vec<String> {
    let mut violations = Vec::new();
    let mut modules = BTreeSet::new();
    let mut loose_files = 0;
    for file in rust_files(source) {
        let relative =
            file.strip_prefix(source).expect("the file was found under the source folder");
        if CRATE_ROOTS.iter().any(|root| relative == Path::new(root)) {
            continue;
        }
        loose_files += usize::from(file.parent() == Some(source));
        let module_path = module_path(relative);
        modules.insert(module_path[0].clone());
        let Some(rank) = layers.iter().position(|layer| *layer == module_path[0]) else { continue };

        let mut names = BTreeSet::new();
        scan(tokenize(&file), module_path.len(), &mut names);
        for name in names.iter().filter(|name| !layers[..=rank].contains(&name.as_str())) {
            let reason = match layers.contains(&name.as_str()) {
                true => format!("which is above `{}`", layers[rank]),
                false => "which is not a layer; name the module that defines it".to_owned(),
            };
            violations.push(format!("{} imports crate::{name}, {reason}", relative.display()));
        }
    }
    for module in modules.iter().filter(|module| !layers.contains(&module.as_str())) {
        violations.push(format!("the module `{module}` is not in the list of layers"));
    }
    for layer in layers.iter().filter(|layer| !modules.contains(**layer)) {
        violations.push(format!("the layer `{layer}` does not exist"));
    }
    if loose_files > MAX_LOOSE_FILES {
        violations.push(format!(
            "{loose_files} files are in no folder, and the limit is {MAX_LOOSE_FILES}"
        ));
    }
    violations
}

fn rust_files(folder: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder)
        .unwrap_or_else(|error| panic!("cannot list {}: {error}", folder.display()));
    let mut files = Vec::new();
    for entry in entries {
        let path = entry.expect("a folder's entry is readable").path();
        if path.is_dir() {
            files.extend(rust_files(&path));
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            files.push(path);
        }
    }
    files.sort();
    files
}

/// Both `a/b.rs` and `a/b/mod.rs` hold the module `a::b`.
fn module_path(file: &Path) -> Vec<String> {
    let file = file.with_extension("");
    file.iter()
        .filter(|part| *part != "mod")
        .map(|part| part.to_string_lossy().into_owned())
        .collect()
}

fn tokenize(file: &Path) -> TokenStream {
    let text = fs::read_to_string(file)
        .unwrap_or_else(|error| panic!("cannot read {}: {error}", file.display()));
    text.parse().unwrap_or_else(|error| panic!("cannot tokenize {}: {error}", file.display()))
}

/// Collects the names that `code` takes from the crate's root, which is `depth` modules above it.
fn scan(code: TokenStream, depth: usize, names: &mut BTreeSet<String>) {
    let tokens: Vec<_> = code.into_iter().collect();
    for (at, token) in tokens.iter().enumerate() {
        match token {
            TokenTree::Group(group) => {
                let is_module = group.delimiter() == Delimiter::Brace
                    && at >= 2
                    && is_word(&tokens[at - 2], "mod");
                scan(group.stream(), depth + usize::from(is_module), names);
            }
            // `pub(crate)` and `pub(super)` end with the keyword, and import nothing.
            TokenTree::Ident(word)
                if (word == "crate" || word == "super") && at + 1 < tokens.len() =>
            {
                follow(&tokens[at..], depth, names);
            }
            _ => {}
        }
    }
}

/// Follows a path that starts `depth` modules below the root, and collects what it names there.
fn follow(path: &[TokenTree], depth: usize, names: &mut BTreeSet<String>) {
    match path {
        [TokenTree::Ident(word), rest @ ..]
            if word == "crate" || word == "super" || word == "self" =>
        {
            let depth = match word.to_string().as_str() {
                "crate" => 0,
                "super" => depth.saturating_sub(1),
                _ => depth,
            };
            match rest {
                [first, second, rest @ ..] if is_mark(first, ':') && is_mark(second, ':') => {
                    follow(rest, depth, names)
                }
                // Another name for the root would hide every import that is made through it.
                [next, ..] if depth == 0 && is_word(next, "as") => {
                    names.insert("self".to_owned());
                }
                _ => {}
            }
        }
        [TokenTree::Group(group), ..] => {
            let tokens: Vec<_> = group.stream().into_iter().collect();
            tokens.split(|token| is_mark(token, ',')).for_each(|path| follow(path, depth, names));
        }
        [name, ..] if depth == 0 => {
            names.insert(name.to_string().trim_start_matches("r#").to_owned());
        }
        _ => {}
    }
}

fn is_word(token: &TokenTree, word: &str) -> bool {
    matches!(token, TokenTree::Ident(ident) if ident == word)
}

fn is_mark(token: &TokenTree, mark: char) -> bool {
    matches!(token, TokenTree::Punct(punct) if punct.as_char() == mark)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A crate with the modules `low` and `high`, and then `files`.
    fn tree(files: &[(&str, &str)]) -> tempfile::TempDir {
        let source = tempfile::tempdir().unwrap();
        let base = [
            ("lib.rs", "pub use crate::high::Name;"),
            ("low/mod.rs", ""),
            ("high.rs", "use crate::low::A;"),
        ];
        for (name, text) in base.iter().chain(files) {
            let path = source.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        source
    }

    #[test]
    fn every_form_of_an_upward_import_is_found() {
        for (file, code, import) in [
            ("low/mod.rs", "use crate::high::Name;", "high"),
            ("low/a.rs", "fn f() -> crate::high::Name {}", "high"),
            ("low/a.rs", "use crate::{low::A, high::Name};", "high"),
            ("low/a.rs", "use crate::{low::{A, B}, {high}};", "high"),
            ("low/mod.rs", "use super::high;", "high"),
            ("low/a.rs", "use super::super::high;", "high"),
            ("low/a/mod.rs", "use self::super::super::high;", "high"),
            ("low/a.rs", "use super::{B, super::high};", "high"),
            ("low/a.rs", "mod tests { use super::super::super::high; }", "high"),
            ("low/a.rs", "fn f() { println!(\"{}\", crate::high::NAME); }", "high"),
            ("low/a.rs", "macro_rules! m { () => { $crate::high::f() } }", "high"),
            ("low/a.rs", "use crate::Name;", "Name"),
            ("low/mod.rs", "use super::*;", "*"),
            ("low/a.rs", "use crate as root;", "self"),
        ] {
            let found = violations(tree(&[(file, code)]).path(), &["low", "high"]);
            let expected = format!("{file} imports crate::{import},");
            assert!(found.len() == 1 && found[0].starts_with(&expected), "{code}: {found:?}");
        }
    }

    #[test]
    fn comments_strings_and_paths_within_a_layer_pass() {
        let code = r#"
            //! See [`crate::high`].
            use super::high; // A sibling of this file, and not crate::high.
            use crate::low::{high, B};
            /** Nor is this crate::high. */
            pub(crate) const TEXT: &str = "crate::high";
            pub(super) mod tests { use super::super::high; use super::*; }
        "#;
        check_layers(tree(&[("low/a.rs", code)]).path(), &["low", "high"]);
    }

    #[test]
    #[should_panic(expected = "high.rs imports crate::low, which is above `high`")]
    fn a_violation_panics_with_the_file_and_the_import() {
        check_layers(tree(&[]).path(), &["high", "low"]);
    }

    #[test]
    fn the_list_must_match_the_modules() {
        let found = violations(tree(&[("extra/mod.rs", "")]).path(), &["low", "gone", "high"]);
        assert_eq!(
            found,
            ["the module `extra` is not in the list of layers", "the layer `gone` does not exist"]
        );
    }

    #[test]
    fn eight_loose_files_pass_and_nine_fail() {
        let layers = ["low", "high", "a", "b", "c", "d", "e", "f", "g", "h"];
        let source = tree(&[]);
        let add = |name: &&str| fs::write(source.path().join(format!("{name}.rs")), "").unwrap();
        layers[2..9].iter().for_each(add);
        check_layers(source.path(), &layers[..9]);
        add(&layers[9]);
        assert_eq!(
            violations(source.path(), &layers),
            ["9 files are in no folder, and the limit is 8"]
        );
    }
}
