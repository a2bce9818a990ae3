//! Encryption with AES-256-GCM. A *message* is a nonce, a tag and then the text.

use arrayvec::ArrayVec;
use aws_lc_rs::aead::{AES_256_GCM, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};

use super::manifest::Chunks;
use super::record::{Kind, RecordHeader};
use crate::base::hash::KeyHash;
use crate::base::key::{EncryptionKey, random_bytes};

const TAG_BYTES: usize = 16;
/// What a message has before its text.
pub(crate) const PREFIX_BYTES: usize = NONCE_LEN + TAG_BYTES;
/// What an encrypted record has before its key: the key's hash, and the start of a message.
pub(crate) const RECORD_PREFIX_BYTES: usize = KeyHash::BYTES + PREFIX_BYTES;

/// Nonces that count up from 96 random bits. They depend on nothing that is stored, so neither a
/// crash nor a restored copy of a drive repeats one.
pub(crate) struct Nonces(u128);

impl Nonces {
    pub fn new() -> Self {
        Self(u128::from_le_bytes(random_bytes()))
    }

    fn next(&mut self) -> [u8; NONCE_LEN] {
        self.0 = self.0.wrapping_add(1);
        *self.0.to_le_bytes().first_chunk().expect("12 of 16 bytes")
    }
}

pub(crate) struct Cipher(LessSafeKey);

impl Cipher {
    /// About what the library keeps for one key.
    pub const MEMORY_BYTES: usize = 768;

    pub fn new(key: &EncryptionKey) -> Self {
        Self(LessSafeKey::new(UnboundKey::new(&AES_256_GCM, &key.0).expect("it has 256 bits")))
    }

    /// Encrypts a message's text, and fills in its prefix. `context` is authenticated with it.
    pub fn encrypt(&self, nonces: &mut Nonces, context: &[u8], message: &mut [u8]) {
        let ((prefix, text), nonce) = (message.split_at_mut(PREFIX_BYTES), nonces.next());
        let unique = Nonce::assume_unique_for_key(nonce);
        let tag = self.0.seal_in_place_separate_tag(unique, Aad::from(context), text);
        prefix[..NONCE_LEN].copy_from_slice(&nonce);
        prefix[NONCE_LEN..].copy_from_slice(tag.expect("the text is short enough").as_ref());
    }

    /// Decrypts a message's text, if it is authentic. Otherwise the text is lost.
    pub fn decrypt<'a>(&self, context: &[u8], message: &'a mut [u8]) -> Option<&'a mut [u8]> {
        let (prefix, text) = message.split_at_mut_checked(PREFIX_BYTES)?;
        let (nonce, tag) = prefix.split_first_chunk()?;
        let nonce = Nonce::assume_unique_for_key(*nonce);
        self.0.open_in_place_separate_tag(nonce, Aad::from(context), tag, text).ok()
    }

    /// Encrypts the part of a record that follows its header and serial number.
    pub fn encrypt_body(&self, nonces: &mut Nonces, header: &RecordHeader, body: &mut [u8]) {
        let (context, message) = split_body(header, body).expect("it is a whole record's");
        self.encrypt(nonces, &context, message);
    }

    /// Decrypts the key and the value of a whole record. Returns whether they are authentic.
    pub fn decrypt_record(&self, header: &RecordHeader, record: &mut [u8]) -> bool {
        let body = record.get_mut(header.key_range().start..header.value_range().end);
        let parts = body.and_then(|body| split_body(header, body));
        parts.is_some_and(|(context, message)| self.decrypt(&context, message).is_some())
    }
}

type Context = ArrayVec<u8, { KeyHash::BYTES + 18 + size_of::<Chunks>() }>;

/// What is authenticated with a record's message, and that message. A manifest stays readable, as
/// recovery and reclaim need it even when its tenant's key is gone.
fn split_body<'a>(header: &RecordHeader, body: &'a mut [u8]) -> Option<(Context, &'a mut [u8])> {
    let is_large = header.kind == Kind::Large;
    let end = body.len().checked_sub(if is_large { header.value_bytes as usize } else { 0 })?;
    let (front, manifest) = body.split_at_mut(end);
    let (hash, message) = front.split_at_mut_checked(KeyHash::BYTES)?;
    // An item gets its CAS and its serial number later, and a copy may get another expiry.
    let shape = RecordHeader { serial: 0, ..*header }.shape();
    let id = if header.kind == Kind::Chunk { header.cas } else { 0 };
    let mut context = Context::new();
    context.try_extend_from_slice(hash).ok()?;
    context.try_extend_from_slice(&shape.to_le_bytes()).ok()?;
    context.try_extend_from_slice(&header.tenant.0.to_le_bytes()).ok()?;
    context.try_extend_from_slice(&header.flags.to_le_bytes()).ok()?;
    context.try_extend_from_slice(&id.to_le_bytes()).ok()?;
    context.try_extend_from_slice(manifest).ok()?;
    Some((context, message))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::ids::TenantId;

    #[test]
    fn a_record_opens_only_unchanged_and_with_its_key() {
        let [cipher, other] = [1, 2].map(|byte| Cipher::new(&[byte; 32].into()));
        for kind in [Kind::Value, Kind::Large, Kind::Chunk] {
            let new = RecordHeader::new(kind, b"key", b"value");
            let header = RecordHeader { is_encrypted: true, ..new };
            let start = header.key_range().start;
            let clear = [&vec![0; start + RECORD_PREFIX_BYTES][..], b"keyvalue"].concat();
            let (mut record, mut again, mut nonces) = (clear.clone(), clear, Nonces::new());
            cipher.encrypt_body(&mut nonces, &header, &mut record[start..]);
            cipher.encrypt_body(&mut nonces, &header, &mut again[start..]);
            assert_ne!(record, again);
            assert_eq!(record.ends_with(b"value"), kind == Kind::Large);

            assert!(!other.decrypt_record(&header, &mut record.clone()));
            for at in start..record.len() {
                let mut changed = record.clone();
                changed[at] ^= 1;
                assert!(!cipher.decrypt_record(&header, &mut changed));
                assert!(!cipher.decrypt_record(&header, &mut record.clone()[..at]));
            }
            for (changed, counts) in [
                (RecordHeader { flags: 1, ..header }, true),
                (RecordHeader { tenant: TenantId(1), ..header }, true),
                (RecordHeader { compressed: true, ..header }, true),
                (RecordHeader { cas: 1, ..header }, kind == Kind::Chunk),
            ] {
                assert_eq!(cipher.decrypt_record(&changed, &mut record.clone()), !counts);
            }
            assert!(cipher.decrypt_record(&header, &mut record) && record.ends_with(b"keyvalue"));
        }
    }
}
