//! Checks of what describes a whole drive: its superblock, label, journal and list of tenants.

use super::{ADDRESS, GENERATION, SALT, flip, overwrite};
use crate::base::clock::Now;
use crate::format::checksum::crc;
use crate::format::journal::{self, JournalRoot, RoundBuffer, RoundHeader};
use crate::format::membership::{Membership, SHARES, Share};
use crate::format::secret::Secret;
use crate::format::superblock::{
    CHECKED_FROM, Found, LABEL, MAGIC, Root, SUPERBLOCK_BYTES, Superblock, sign,
};
use crate::format::{BLOCK_BYTES, Generation, Geometry, catalog};

type Block = [u8; SUPERBLOCK_BYTES];

pub(super) fn superblocks(bytes: &[u8], place: usize) {
    let find = |[first, second]: &[Block; 2]| Superblock::find([first, second]);
    let sound = encoded(&sound_superblock());
    let mut both = [sound; 2];
    let (edited, start) = (place / SUPERBLOCK_BYTES % 2, place % SUPERBLOCK_BYTES);
    overwrite(&mut both[edited][start..], bytes);

    // A checksum catches every change this short, and the other copy is then used.
    if bytes.len() <= 4 && start >= CHECKED_FROM && both[edited] != sound {
        let superblock = Box::new(sound_superblock());
        assert_eq!(find(&both), Found::Superblock { superblock, copy: 1 - edited });
    }

    sign(&mut both[edited]);
    let superblock = match find(&both) {
        Found::Superblock { superblock, .. } => superblock,
        Found::Newer { .. } => return,
        lost => panic!("{lost:?}, although one copy is sound"),
    };
    // The engine uses these as indices without checking them again.
    let Superblock { geometry, membership: Membership { members, shares, .. }, root, .. } =
        &*superblock;
    assert!(geometry.is_valid());
    assert_eq!(shares.len(), SHARES);
    assert!(shares.iter().all(|share| usize::from(share.home.max(share.holder)) < members.len()));
    match root {
        Root::Journal(journal) => check_place_of(journal, geometry),
        Root::Version1(root) => assert_eq!(root.logs.len(), geometry.partitions as usize),
    }
    assert_eq!(find(&[encoded(&superblock); 2]), Found::Superblock { superblock, copy: 0 });
}

/// Each half of the journal must lie on the device, and outside segment 0.
fn check_place_of(journal: &JournalRoot, geometry: &Geometry) {
    for half in [0, 1] {
        let mut offset = 0;
        while offset < journal.half_bytes(geometry) {
            let (address, bytes) = journal.locate(geometry, half, offset);
            assert!(address.0 >= geometry.segment_bytes.into());
            assert!(bytes > 0 && address.plus(bytes).0 <= geometry.size_bytes);
            offset += bytes;
        }
    }
}

pub(super) fn label(bytes: &[u8], place: usize) {
    let (superblock, mut label) = (sound_superblock(), [0; SUPERBLOCK_BYTES]);
    superblock.encode_label(&mut label);
    let (lost, own) = ([0; SUPERBLOCK_BYTES], Some(superblock.copies()[1]));
    assert_eq!(Superblock::second_copy([&lost, &label]), own);

    overwrite(&mut label[place % SUPERBLOCK_BYTES..], bytes);
    sign(&mut label);
    assert_eq!(Superblock::second_copy([&encoded(&superblock), &label]), own);
    // Without the first copy the label is believed, so what it says must be safe to read.
    let Some(address) = Superblock::second_copy([&lost, &label]) else { return };
    assert!(address.0 < Geometry::SIZE_BYTES_MAX && address.0.is_multiple_of(BLOCK_BYTES as u64));

    flip(&mut label[MAGIC.len()..], place);
    let usual = if label.starts_with(&MAGIC) { LABEL } else { JournalRoot::ANCHOR };
    assert_eq!(Superblock::second_copy([&lost, &label]), Some(usual));
}

/// Its second copy is not in the usual place, as after a change from format 1.
fn sound_superblock() -> Superblock {
    let shares = vec![Share { home: 0, holder: 0, since: GENERATION }; SHARES];
    let members = vec![SALT];
    let membership = Membership { era: 1, epoch: 1, promised: 1, members, voters: 1, shares };
    let geometry = Geometry::for_size(1 << 30).expect("a usual size");
    let root = Root::Journal(JournalRoot::new(geometry.locate(ADDRESS).0));
    Superblock {
        root,
        ..Superblock::new(SALT, Secret::Clear([1; 16]), geometry, membership, Now::default())
    }
}

fn encoded(superblock: &Superblock) -> Block {
    let mut block = [0; SUPERBLOCK_BYTES];
    superblock.encode(&mut block);
    block
}

pub(super) fn round(bytes: &[u8], place: usize) {
    RoundHeader::decode(bytes, SALT, ADDRESS).map(|header| header.items(bytes));

    // The first eight bytes change the two lengths in the header, and the rest are the items.
    let Some((changes, body)) = bytes.split_first_chunk::<8>() else { return };
    let mut round = RoundBuffer::default().finish(SALT, GENERATION, ADDRESS, BLOCK_BYTES);
    round.truncate(journal::HEADER_BYTES);
    round.extend_from_slice(body);
    let lengths = [body.len(), round.len().next_multiple_of(BLOCK_BYTES)];
    let lengths = lengths.into_iter().flat_map(|length| (length as u32).to_le_bytes());
    let changed: Vec<_> = lengths.zip(changes).map(|(byte, change)| byte ^ change).collect();
    round[24..32].copy_from_slice(&changed);
    round[4..8].copy_from_slice(&crc(body).to_le_bytes());
    SALT.at(GENERATION, ADDRESS).sign(&mut round[..journal::HEADER_BYTES]);
    let Some(header) = RoundHeader::decode(&round, SALT, ADDRESS) else { return };
    // A reader moves on by this much.
    assert!(header.round_bytes > 0 && header.round_bytes.is_multiple_of(BLOCK_BYTES));
    let Some(items) = header.items(&round) else { return };

    let mut buffer = RoundBuffer::default();
    items.iter().for_each(|item| buffer.push(item));
    let end = buffer.padded_bytes(1);
    let mut again = buffer.finish(SALT, GENERATION, ADDRESS, BLOCK_BYTES);
    let read = |bytes: &[u8], address| {
        let found = RoundHeader::decode(bytes, SALT, address)?.items(bytes)?;
        Some(found == items)
    };
    assert_eq!(read(&again, ADDRESS), Some(true));
    assert_eq!(read(&again, ADDRESS.plus(BLOCK_BYTES)), None);
    assert_eq!(read(&again[..place % end], ADDRESS), None);
    // No bit of the generation is flipped: that would also change the binding.
    flip(&mut again[24..end], place);
    assert_eq!(read(&again, ADDRESS), None);
}

pub(super) fn tenants(body: &[u8]) {
    let mut bytes = catalog::encode((1, &catalog::Entries::new()), None, SALT, ADDRESS);
    bytes.extend_from_slice(body);
    let stated = bytes.len() as u32;
    bytes[4..8].copy_from_slice(&stated.to_le_bytes());
    SALT.at(Generation(0), ADDRESS).sign(&mut bytes);
    let decode = |bytes: &[u8]| {
        let stored = catalog::Stored::decode(bytes, SALT, ADDRESS)?;
        Some((stored.version, stored.entries(None)?))
    };
    let Some((version, entries)) = decode(&bytes) else { return };
    assert!(catalog::size_bytes(&entries) <= bytes.len());
    let again = catalog::encode((version, &entries), None, SALT, ADDRESS);
    assert_eq!(decode(&again), Some((version, entries)));
}
