//! One thread's run: its connections, its epoll loop and its clock.

use std::io::ErrorKind;
use std::net::SocketAddr;
use std::os::fd::{AsRawFd, OwnedFd};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token};
use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, timerfd_create, timerfd_settime,
};

use super::connection::Connection;
use super::exchange::Exchange;
use super::report::Tally;
use super::requests::Requests;
use crate::host::thread_cpu_seconds;
use crate::interrupt::{self, TICK};
use crate::progress::Progress;

/// epoll sleeps in whole milliseconds, so an open loop is woken by a timer. Spinning would be more
/// punctual, but a host that caps a guest's CPU time then stops the whole guest for milliseconds.
const TIMER: Token = Token(usize::MAX);

pub(super) struct Driver<'a> {
    poll: Poll,
    timer: OwnedFd,
    connections: Vec<Connection>,
    requests: Requests<'a>,
    exchange: Exchange<'a>,
    /// Where an open loop's search for a connection starts.
    cursor: usize,
}

impl<'a> Driver<'a> {
    pub fn connect(
        server: SocketAddr,
        login: Option<&str>,
        exchange: Exchange<'a>,
        seed: u64,
    ) -> Result<Self> {
        let workload = exchange.workload;
        let poll = Poll::new().context("cannot make an epoll instance")?;
        let connections = (0..workload.connections)
            .map(|index| {
                Connection::open(server, login, workload.timeout, poll.registry(), Token(index))
            })
            .collect::<Result<_, _>>()
            .with_context(|| format!("cannot connect to {server}"))?;
        let timer = timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)?;
        poll.registry().register(&mut SourceFd(&timer.as_raw_fd()), TIMER, Interest::READABLE)?;
        Ok(Self {
            poll,
            timer,
            connections,
            requests: Requests::new(workload, seed),
            exchange,
            cursor: 0,
        })
    }

    pub fn run(mut self, progress: &Progress) -> Result<Tally> {
        let closed = self.exchange.workload.rate.is_none();
        let mut events = Events::with_capacity(self.connections.len() + 1);
        let (start, cpu_before) = (Instant::now(), thread_cpu_seconds());
        let clock = || start.elapsed().as_nanos() as u64;
        let (mut next_tick_ns, mut alarm_ns) = (0, 0);
        if closed {
            (0..self.connections.len()).try_for_each(|index| self.top_up(index, clock()))?;
        }
        loop {
            let now_ns = clock();
            let next_ns = if closed { None } else { self.send_due(now_ns)? };
            if let Some(due_ns) =
                next_ns.filter(|&due_ns| due_ns != std::mem::replace(&mut alarm_ns, due_ns))
            {
                let it_value =
                    Duration::from_nanos(due_ns.saturating_sub(clock()).max(1)).try_into()?;
                let once = Itimerspec { it_value, it_interval: Default::default() };
                timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &once)?;
            }
            let idle = |connection: &Connection| connection.pipeline.in_flight == 0;
            if self.requests.due_ns(now_ns).is_none() && self.connections.iter().all(idle) {
                break;
            }
            if now_ns >= next_tick_ns {
                next_tick_ns = now_ns + TICK.as_nanos() as u64;
                progress.show(self.requests.share_done(now_ns));
                self.check_patience(now_ns)?;
            }
            match self.poll.poll(&mut events, Some(TICK)) {
                Err(cause) if cause.kind() == ErrorKind::Interrupted => continue,
                result => result?,
            }
            for event in events.iter().filter(|event| event.token() != TIMER) {
                let index = event.token().0;
                let connection = &mut self.connections[index];
                connection.receive(&mut self.exchange, event.is_read_closed(), clock)?;
                if closed { self.top_up(index, clock())? } else { connection.flush()? }
            }
        }
        let mut tally = self.exchange.tally;
        tally.report.seconds = start.elapsed().as_secs_f64();
        tally.report.client_cpu_seconds = thread_cpu_seconds() - cpu_before;
        tally.report.unsent = self.requests.unsent();
        Ok(tally)
    }

    /// A closed loop: fills one connection's pipeline, and writes it in one batch.
    fn top_up(&mut self, index: usize, now_ns: u64) -> Result<()> {
        while self.connections[index].pipeline.in_flight < self.exchange.workload.depth
            && self.requests.due_ns(now_ns).is_some()
            && !self.exchange.must_wait(&self.connections[index].pipeline)
        {
            self.send(index, now_ns);
        }
        self.connections[index].flush()
    }

    /// An open loop: sends all that is due and has room. Returns when the next is due, unless it
    /// must wait for room.
    fn send_due(&mut self, now_ns: u64) -> Result<Option<u64>> {
        let next_ns = loop {
            let Some(due_ns) = self.requests.due_ns(now_ns) else { break None };
            if due_ns > now_ns {
                break Some(due_ns);
            }
            let Some(index) = self.least_busy() else { break None };
            self.send(index, due_ns);
        };
        self.connections.iter_mut().try_for_each(Connection::flush)?;
        Ok(next_ns)
    }

    /// As in a program's pool, a request waits behind another only if no connection is idle.
    fn least_busy(&mut self) -> Option<usize> {
        let (mut best, mut least) = (None, self.exchange.workload.depth);
        for index in (self.cursor..self.connections.len()).chain(0..self.cursor) {
            let in_flight = self.connections[index].pipeline.in_flight;
            if in_flight < least {
                (best, least) = (Some(index), in_flight);
            }
            if least == 0 {
                break;
            }
        }
        best.inspect(|index| self.cursor = index + 1)
    }

    fn send(&mut self, index: usize, sent_ns: u64) {
        let (verb, pipeline) = (self.requests.draw(), &mut self.connections[index].pipeline);
        self.exchange.send(verb, sent_ns, pipeline);
    }

    fn check_patience(&self, now_ns: u64) -> Result<()> {
        interrupt::check()?;
        let timeout = self.exchange.workload.timeout;
        let oldest = self.connections.iter().filter_map(|c| c.pipeline.waiting_since_ns()).min();
        ensure!(
            oldest.is_none_or(|sent_ns| Duration::from_nanos(now_ns - sent_ns) < timeout),
            "it stalled: a request had no whole reply in {timeout:?}"
        );
        Ok(())
    }
}
