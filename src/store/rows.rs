//! Which rows a call names, and which bytes of each.

use std::borrow::Cow;

use crate::{Error, Result, limits};

/// Evenly spaced positions along an axis.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Stride {
    /// The first position.
    pub start: u64,
    /// The distance to the next, which may be negative.
    pub step: i64,
    /// How many there are.
    pub count: usize,
}

impl Stride {
    /// `count` neighbours from `start` on.
    pub fn run(start: u64, count: usize) -> Self {
        Self {
            start,
            step: 1,
            count,
        }
    }

    /// A position that is not below `len`, if it has one.
    fn outside(self, len: u64) -> Option<i128> {
        let steps = self.count.checked_sub(1)?;
        let last = i128::from(self.start) + i128::from(self.step) * steps as i128;
        let inside = 0..i128::from(len);
        [self.start.into(), last]
            .into_iter()
            .find(|at| !inside.contains(at))
    }

    pub(super) fn at(self, index: usize) -> u64 {
        self.start
            .wrapping_add_signed(self.step.wrapping_mul(index as i64))
    }
}

/// The rows of a read or a write, in order.
#[derive(Debug, Clone)]
pub enum Rows<'a> {
    /// A slice, which never becomes a list.
    Stride(Stride),
    /// Any rows. A negative index counts from the end.
    List(Cow<'a, [i64]>),
}

impl Rows<'_> {
    /// How many rows there are.
    pub fn count(&self) -> usize {
        match self {
            Self::Stride(stride) => stride.count,
            Self::List(list) => list.len(),
        }
    }

    /// The same rows, borrowing nothing.
    pub fn into_owned(self) -> Rows<'static> {
        match self {
            Self::Stride(stride) => Rows::Stride(stride),
            Self::List(list) => Rows::List(Cow::Owned(list.into_owned())),
        }
    }

    /// Fails unless every row lies in an array `name` of `len` rows.
    pub(super) fn check(&self, name: &str, len: u64) -> Result<()> {
        if self.count() > limits::BATCH_ROWS {
            return Err(Error::Value(format!(
                "{} rows in one call are more than the limit of {}",
                self.count(),
                limits::BATCH_ROWS
            )));
        }
        let outside = match self {
            Self::Stride(stride) => stride.outside(len),
            Self::List(list) if are_plain(list, len) => None,
            Self::List(list) => list
                .iter()
                .find(|&&i| row_of(i, len) >= len)
                .map(|&i| i.into()),
        };
        outside.map_or(Ok(()), |index| Err(out_of_range(index, name, len)))
    }

    #[inline]
    pub(super) fn index(&self, position: usize) -> i64 {
        match self {
            Self::Stride(stride) => stride.at(position) as i64,
            Self::List(list) => list[position],
        }
    }

    /// The row at `position`. The caller's list may have changed since it was checked.
    #[inline]
    pub(super) fn at(&self, position: usize, name: &str, len: u64) -> Result<u64> {
        let index = self.index(position);
        match row_of(index, len) {
            row if row < len => Ok(row),
            _ => Err(out_of_range(index.into(), name, len)),
        }
    }
}

/// Whether every index lies in `0..len`. It looks only at sign bits, so that it is vectorised.
#[inline]
fn are_plain(indices: &[i64], len: u64) -> bool {
    let last = len as i64 - 1;
    let signs = |signs: i64, &index: &i64| signs | index | last.wrapping_sub(index);
    indices.iter().fold(0, signs) >= 0
}

/// At least `len` if the index is out of range.
#[inline]
pub(super) fn row_of(index: i64, len: u64) -> u64 {
    (index as u64).wrapping_add(len & (index >> 63) as u64)
}

#[cold]
fn out_of_range(index: i128, name: &str, len: u64) -> Error {
    Error::Index(format!(
        "index {index} is out of range for {name:?}, which has {len} rows"
    ))
}

/// The bytes that a part takes from each row: runs of one length, at offsets within the row.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) struct Runs {
    pub offsets: Cow<'static, [usize]>,
    pub len: usize,
}

impl Runs {
    /// `part` has a stride for each of the row's leading axes; the other axes are taken whole.
    pub fn of(part: &[Stride], row_shape: &[usize], item_size: usize) -> Result<Self> {
        if part.len() > row_shape.len() {
            return Err(Error::Index(format!(
                "too many indices: a row has {} axes, but {} were indexed",
                row_shape.len(),
                part.len()
            )));
        }
        let is_empty = row_shape.contains(&0) || part.iter().any(|stride| stride.count == 0);
        let mut pitch = item_size * row_shape[part.len()..].iter().product::<usize>();
        let mut runs = Self {
            offsets: Cow::Borrowed(&[0]),
            len: pitch,
        };
        for (axis, (stride, &size)) in part.iter().zip(row_shape).enumerate().rev() {
            if let Some(index) = stride.outside(size as u64) {
                return Err(Error::Index(format!(
                    "index {index} is out of range for axis {} with size {size}",
                    axis + 1
                )));
            }
            // Readers take a run as long as the row for all of the result.
            if stride.step == 0 && stride.count > 1 {
                return Err(Error::Value("the step of a part cannot be 0".into()));
            }
            let offset = |index| stride.at(index) as usize * pitch;
            if is_empty {
                runs.len = 0;
            } else if runs.len == pitch && runs.offsets.len() == 1 && stride.step == 1 {
                runs.len *= stride.count;
                runs.offsets = vec![offset(0)].into();
            } else {
                let inner = &runs.offsets;
                let each = |index| inner.iter().map(move |within| offset(index) + within);
                let (mut offsets, count) = (Vec::new(), stride.count * inner.len());
                offsets.try_reserve_exact(count).map_err(|_| {
                    Error::System(format!("out of memory: this part has {count} pieces a row"))
                })?;
                offsets.extend((0..stride.count).flat_map(each));
                runs.offsets = offsets.into();
            }
            pitch *= size;
        }
        Ok(runs)
    }

    pub fn bytes(&self) -> usize {
        self.offsets.len() * self.len
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn neighbouring_items_of_a_part_form_one_run() {
        let runs = Runs::of(&[Stride::run(1, 2), Stride::run(0, 5)], &[4, 5], 4).unwrap();
        assert_eq!((&runs.offsets[..], runs.len), (&[20][..], 40));
        let runs = Runs::of(&[Stride::run(1, 2), Stride::run(3, 2)], &[4, 5], 4).unwrap();
        assert_eq!((&runs.offsets[..], runs.len), (&[32, 52][..], 8));
    }

    #[test]
    fn a_reversed_axis_is_read_backwards() {
        let backwards = Stride {
            start: 2,
            step: -1,
            count: 3,
        };
        let runs = Runs::of(&[backwards], &[3, 2], 1).unwrap();
        assert_eq!((&runs.offsets[..], runs.len), (&[4, 2, 0][..], 2));
    }

    #[test]
    fn no_part_ends_the_process_or_repeats_a_position() {
        let every = |step, count| Stride {
            start: 0,
            step,
            count,
        };
        let huge = every(2, 1 << 58);
        assert_eq!(Runs::of(&[huge], &[1 << 59, 0], 1).unwrap().bytes(), 0);
        let part = [every(1, 0), huge];
        assert_eq!(Runs::of(&part, &[2, 1 << 59], 1).unwrap().bytes(), 0);
        assert!(Runs::of(&[huge], &[1 << 59], 1).is_err());
        assert!(Runs::of(&[every(0, 2)], &[1], 1).is_err());
    }

    #[test]
    fn indices_at_both_extremes_are_out_of_range() {
        for index in [i64::MIN, -6, 5, i64::MAX] {
            let error = Rows::List(vec![0, index].into()).check("x", 5).unwrap_err();
            assert!(error.to_string().contains(&index.to_string()));
        }
        assert_eq!(Rows::List(vec![-5, 4].into()).check("x", 5), Ok(()));
    }
}
