//! Decides whether the history of one key is linearizable.
//!
//! This is Wing and Gong's search, with Lowe's memory of the points already tried. A connection
//! has one request out at a time, so a point is a position in each one's list, and the key's state.

use std::collections::{HashMap, HashSet};

/// A request and its reply.
#[derive(Clone, Debug)]
pub enum Action {
    Get(Option<String>),
    Gets(Option<(String, u64)>),
    Set(String),
    /// The token must come from a `gets` that has returned.
    Cas {
        token: u64,
        value: String,
        reply: String,
    },
    Incr {
        delta: u64,
        reply: String,
    },
    Append {
        suffix: String,
        reply: String,
    },
    Delete {
        reply: String,
    },
}

#[derive(Clone, Debug)]
pub struct Operation {
    pub call_ns: u128,
    pub return_ns: u128,
    pub action: Action,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Item {
    value: String,
    /// The server chooses it, so it is unknown until a `gets` shows it.
    token: Option<u64>,
}

type State = Option<Item>;

const NOT_NUMERIC: &str = "CLIENT_ERROR cannot increment or decrement non-numeric value";

/// The state that an action leaves, or none if its reply is impossible in this state.
fn step(state: &State, action: &Action) -> Option<State> {
    let stored = |value: &str| Some(Item { value: value.to_owned(), token: None });
    let unchanged_if = |possible: bool| possible.then(|| state.clone());
    match (action, state) {
        (Action::Set(value), _) => Some(stored(value)),
        (Action::Get(found), _) => {
            unchanged_if(found.as_ref() == state.as_ref().map(|item| &item.value))
        }
        (Action::Gets(Some((value, token))), Some(item)) => {
            let same = *value == item.value && item.token.is_none_or(|known| known == *token);
            same.then(|| Some(Item { token: Some(*token), ..item.clone() }))
        }
        (Action::Gets(found), _) => unchanged_if(found.is_none() && state.is_none()),
        (Action::Cas { token, value, reply }, Some(item)) if item.token == Some(*token) => {
            (reply == "STORED").then(|| stored(value))
        }
        (Action::Cas { reply, .. }, Some(_)) => unchanged_if(reply == "EXISTS"),
        (Action::Incr { delta, reply }, Some(item)) => match item.value.parse::<u64>() {
            Ok(number) => {
                (*reply == number.wrapping_add(*delta).to_string()).then(|| stored(reply))
            }
            Err(_) => unchanged_if(reply == NOT_NUMERIC),
        },
        (Action::Append { suffix, reply }, Some(item)) => {
            (reply == "STORED").then(|| stored(&format!("{}{suffix}", item.value)))
        }
        (Action::Append { reply, .. }, None) => unchanged_if(reply == "NOT_STORED"),
        (Action::Delete { reply }, Some(_)) => (reply == "DELETED").then_some(None),
        (
            Action::Cas { reply, .. } | Action::Incr { reply, .. } | Action::Delete { reply },
            None,
        ) => unchanged_if(reply == "NOT_FOUND"),
    }
}

/// Takes each connection's operations, in order, on a key that starts absent. An error shows the
/// furthest point that any order reached.
pub fn check(connections: &[Vec<Operation>]) -> Result<(), String> {
    check_tokens(connections)?;
    let mut to_try: Vec<(Vec<usize>, State)> = vec![(vec![0; connections.len()], None)];
    let mut seen = HashSet::new();
    let mut furthest = (0, None, Vec::new());
    while let Some((positions, state)) = to_try.pop() {
        let heads: Vec<_> =
            connections.iter().zip(&positions).map(|(list, &at)| list.get(at)).collect();
        let Some(first_return_ns) = heads.iter().flatten().map(|head| head.return_ns).min() else {
            return Ok(());
        };
        for (connection, head) in heads.iter().enumerate() {
            // Nothing takes effect ahead of an operation that returned before it was called.
            let head = head.filter(|head| head.call_ns <= first_return_ns);
            let Some(after) = head.and_then(|head| step(&state, &head.action)) else { continue };
            let mut point = (positions.clone(), after);
            point.0[connection] += 1;
            if seen.insert(point.clone()) {
                to_try.push(point);
            }
        }
        let done: usize = positions.iter().sum();
        if done >= furthest.0 {
            furthest = (done, state, heads);
        }
    }
    let (done, state, heads) = furthest;
    Err(format!("after {done} operations the key is {state:?}, and none can follow: {heads:#?}"))
}

/// The search believes any token for a new value, so one that is given out twice is found here.
fn check_tokens(connections: &[Vec<Operation>]) -> Result<(), String> {
    let mut values = HashMap::new();
    for operation in connections.iter().flatten() {
        if let Action::Gets(Some((value, token))) = &operation.action
            && let Some(other) = values.insert(token, value).filter(|&other| other != value)
        {
            return Err(format!("{other} and {value} both had the CAS {token}"));
        }
    }
    Ok(())
}

mod tests {
    use super::*;

    /// Each action has its call and return times, and a connection of its own.
    fn passes(history: &[(u128, u128, Action)]) -> bool {
        let alone = |(call_ns, return_ns, action)| vec![Operation { call_ns, return_ns, action }];
        check(&history.iter().cloned().map(alone).collect::<Vec<_>>()).is_ok()
    }

    /// Whether two actions may overlap, once the key is known to hold 1 with the CAS 7.
    fn may_race(first: Action, second: Action) -> bool {
        passes(&[(0, 1, set("1")), (2, 3, gets("1", 7)), (4, 6, first), (5, 7, second)])
    }

    fn set(value: &str) -> Action {
        Action::Set(value.into())
    }

    fn get(value: &str) -> Action {
        Action::Get(Some(value.into()))
    }

    fn gets(value: &str, token: u64) -> Action {
        Action::Gets(Some((value.into(), token)))
    }

    #[test]
    fn an_old_value_passes_only_until_the_new_one_has_been_seen() {
        let old_read_from = |call_ns| {
            passes(&[(0, 1, set("1")), (2, 9, set("2")), (3, 5, get("2")), (call_ns, 8, get("1"))])
        };
        assert!(old_read_from(4));
        assert!(!old_read_from(6));
    }

    #[test]
    fn only_one_of_two_racing_changes_may_see_the_old_state() {
        let cas = |reply: &str| Action::Cas { token: 7, value: "2".into(), reply: reply.into() };
        let incr = |reply: &str| Action::Incr { delta: 1, reply: reply.into() };
        let delete = |reply: &str| Action::Delete { reply: reply.into() };
        for (loser, winner) in [
            (cas("EXISTS"), cas("STORED")),
            (incr("3"), incr("2")),
            (delete("NOT_FOUND"), delete("DELETED")),
        ] {
            assert!(may_race(loser.clone(), winner.clone()), "{winner:?}");
            assert!(!may_race(winner.clone(), winner.clone()), "{winner:?}");
            assert!(!may_race(loser.clone(), loser), "{winner:?}");
        }
    }

    #[test]
    fn a_lost_append_is_rejected() {
        let append =
            |suffix: &str| Action::Append { suffix: suffix.into(), reply: "STORED".into() };
        let ends_as = |value| {
            passes(&[
                (0, 1, set("1")),
                (2, 4, append("2")),
                (3, 5, append("3")),
                (6, 7, get(value)),
            ])
        };
        assert_eq!(["123", "132", "12", "13"].map(ends_as), [true, true, false, false]);
    }

    #[test]
    fn a_cas_must_change_with_the_value_and_only_then() {
        assert!(may_race(set("2"), gets("2", 8)));
        assert!(!may_race(set("2"), gets("2", 7)));
        assert!(!may_race(get("1"), gets("1", 8)));
    }
}
