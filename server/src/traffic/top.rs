//! A table of the names with the highest scores, in a bounded number of rows.

use arrayvec::ArrayVec;
use windrow_engine::KEY_BYTES_MAX;

/// What a search reads is kept apart from the names, so that it takes few cache lines.
#[derive(Default)]
pub(super) struct Top<T> {
    /// Each row's hash and score.
    heads: Vec<(u64, u64)>,
    rows: Vec<(ArrayVec<u8, KEY_BYTES_MAX>, T)>,
}

impl<T: Default> Top<T> {
    /// Adds `weight` to a name's score. In a full table a new name takes the lowest row's place and
    /// its score, with a chance that falls as that score rises. So the names that come once do not
    /// keep pushing each other out, and one that keeps coming gets in (randomized admission).
    pub fn add(
        &mut self,
        (name, hash): (&[u8], u64),
        weight: u64,
        (rows_max, random): (usize, &mut fastrand::Rng),
    ) -> Option<&mut T> {
        let admits = |lowest| random.u64(..lowest + weight) < weight;
        let (score, row) = self.row(name, hash, rows_max, admits)?;
        *score += weight;
        Some(row)
    }

    /// Gives a name a score, if it has a row or that is enough for one. A score of 0 removes it.
    pub fn set(
        &mut self,
        (name, hash): (&[u8], u64),
        score: u64,
        rows_max: usize,
    ) -> Option<&mut T> {
        if score == 0 {
            self.remove(self.heads.iter().position(|head| head.0 == hash)?);
            return None;
        }
        let (own, row) = self.row(name, hash, rows_max, |lowest| score > lowest)?;
        *own = score;
        Some(row)
    }

    fn row(
        &mut self,
        name: &[u8],
        hash: u64,
        rows_max: usize,
        admits: impl FnOnce(u64) -> bool,
    ) -> Option<(&mut u64, &mut T)> {
        let new = || (name.try_into().expect("it is at most a key"), T::default());
        let place = match self.heads.iter().position(|head| head.0 == hash) {
            Some(place) => place,
            None if self.heads.len() < rows_max => {
                self.heads.push((hash, 0));
                self.rows.push(new());
                self.heads.len() - 1
            }
            None => {
                let place = self.lowest().filter(|&place| admits(self.heads[place].1))?;
                (self.heads[place].0, self.rows[place]) = (hash, new());
                place
            }
        };
        Some((&mut self.heads[place].1, &mut self.rows[place].1))
    }

    fn lowest(&self) -> Option<usize> {
        self.heads.iter().enumerate().min_by_key(|(_, head)| head.1).map(|(place, _)| place)
    }

    /// The score that a new name must beat.
    pub fn floor(&self, rows_max: usize) -> u64 {
        self.lowest().filter(|_| self.heads.len() >= rows_max).map_or(0, |at| self.heads[at].1)
    }

    /// Gives each row a new score. One that gets 0 is removed.
    pub fn rescore(&mut self, mut score_of: impl FnMut(u64, &mut T) -> u64) {
        for place in (0..self.heads.len()).rev() {
            self.heads[place].1 = score_of(self.heads[place].1, &mut self.rows[place].1);
            if self.heads[place].1 == 0 {
                self.remove(place);
            }
        }
    }

    /// Removes the lowest rows, and frees their memory.
    pub fn trim(&mut self, rows_max: usize) {
        while let Some(place) = self.lowest().filter(|_| self.heads.len() > rows_max) {
            self.remove(place);
        }
        self.heads.shrink_to(rows_max);
        self.rows.shrink_to(rows_max);
    }

    fn remove(&mut self, place: usize) {
        self.heads.swap_remove(place);
        self.rows.swap_remove(place);
    }

    /// Each row's name, score and contents.
    pub fn rows(&mut self) -> impl Iterator<Item = (&[u8], u64, &mut T)> {
        self.rows.iter_mut().zip(&self.heads).map(|((name, row), head)| (&name[..], head.1, row))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_with_a_thousandth_of_the_traffic_stands_out_from_names_that_come_once() {
        let (mut top, mut random) = (Top::<u64>::default(), fastrand::Rng::with_seed(1));
        for number in 1..60_000u64 {
            let hash = if number % 1000 == 0 { 0 } else { number };
            if let Some(count) = top.add((&hash.to_le_bytes(), hash), 7, (256, &mut random)) {
                *count += 1;
            }
        }
        top.trim(16);
        let (name, _, count) = top.rows().max_by_key(|row| *row.2).unwrap();
        assert!(name == [0; 8] && *count > 20, "{count}");
        assert_eq!(top.rows().count(), 16);
    }
}
