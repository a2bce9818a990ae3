//! One change, as the record holds it.

use windrow_engine::KEY_BYTES_MAX;

const KIND: u8 = 0x0f;
const WAS_ABSENT: u8 = 0x40;
const HAS_TENANT: u8 = 0x80;

/// Times are Unix seconds on the clock of the node that made the entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// A client has stored or deleted the key, or has tried to.
    Change,
    /// A client wants the key to expire at this time.
    Touch { due: u32 },
    /// A client wants the key space to be empty at this time.
    Flush { due: u32 },
    /// The node has returned, and found that a peer has stood in for it with this key.
    Return,
}

impl Kind {
    /// It has no time, so that it stays due even if the node's clock is set back.
    pub const FLUSH_NOW: Self = Self::Flush { due: 0 };
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Entry<'a> {
    pub kind: Kind,
    /// The tenant's name, which is empty without tenants.
    pub tenant: &'a [u8],
    pub key: &'a [u8],
    /// The node did not have the key, and a peer was out of contact.
    pub was_absent: bool,
}

impl<'a> Entry<'a> {
    pub(super) const BYTES_MAX: usize = 3 + u8::MAX as usize + KEY_BYTES_MAX + size_of::<u32>();

    #[inline]
    pub(super) fn encode(&self, out: &mut Vec<u8>) {
        let (kind, due) = match self.kind {
            Kind::Change => (0, None),
            Kind::Touch { due } => (1, Some(due)),
            Kind::Flush { due } => (2, Some(due)),
            Kind::Return => (3, None),
        };
        let first = kind | if self.was_absent { WAS_ABSENT } else { 0 };
        if self.tenant.is_empty() {
            out.extend_from_slice(&[first, self.key.len() as u8]);
        } else {
            out.extend_from_slice(&[first | HAS_TENANT, self.tenant.len() as u8]);
            out.extend_from_slice(self.tenant);
            out.push(self.key.len() as u8);
        }
        out.extend_from_slice(self.key);
        if let Some(due) = due {
            out.extend_from_slice(&due.to_le_bytes());
        }
    }

    /// Takes the first entry off `bytes`. Returns none if they do not start with a whole one.
    pub(super) fn take(bytes: &mut &'a [u8]) -> Option<Self> {
        let first = *bytes.split_off_first()?;
        let mut counted = || {
            let len = *bytes.split_off_first()?;
            bytes.split_off(..usize::from(len))
        };
        let tenant = if first & HAS_TENANT == 0 { &[] } else { counted()? };
        let key = counted().filter(|key| key.len() <= KEY_BYTES_MAX)?;
        let mut due = || Some(u32::from_le_bytes(bytes.split_off(..4)?.try_into().ok()?));
        let kind = match first & KIND {
            0 => Kind::Change,
            1 => Kind::Touch { due: due()? },
            2 => Kind::Flush { due: due()? },
            3 => Kind::Return,
            _ => return None,
        };
        Some(Self { kind, tenant, key, was_absent: first & WAS_ABSENT != 0 })
    }

    /// Whether `bytes` are nothing but whole entries.
    pub(super) fn are_whole(mut bytes: &'a [u8]) -> bool {
        std::iter::from_fn(|| (!bytes.is_empty()).then(|| Self::take(&mut bytes)))
            .all(|entry| entry.is_some())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_entry_decodes_as_it_was_written_and_not_if_it_is_cut_short() {
        let kinds = [Kind::Change, Kind::Touch { due: 7 }, Kind::Flush { due: 9 }, Kind::Return];
        for (kind, tenant) in kinds.into_iter().flat_map(|kind| [(kind, ""), (kind, "shop")]) {
            let (key, was_absent) = (&[0xff; KEY_BYTES_MAX], tenant.is_empty());
            let entry = Entry { kind, tenant: tenant.as_bytes(), key, was_absent };
            let mut bytes = Vec::new();
            entry.encode(&mut bytes);
            assert_eq!(Entry::take(&mut &bytes[..]), Some(entry));
            assert!(Entry::are_whole(&bytes.repeat(2)));
            assert!((1..bytes.len()).all(|cut| !Entry::are_whole(&bytes[..cut])));
        }
    }

    #[test]
    fn no_bytes_give_a_key_that_is_too_long() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..20_000 {
            let mut bytes = vec![0; random.usize(..600)];
            random.fill(&mut bytes);
            assert!(Entry::take(&mut &bytes[..]).is_none_or(|one| one.key.len() <= KEY_BYTES_MAX));
        }
    }
}
