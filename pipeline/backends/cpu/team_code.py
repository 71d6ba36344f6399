"""The machine code through which a team of threads shares the pieces of a job.

The leader is the thread that steps. It deals each thread a run of pieces, so that the same core
tends to get the same data at every hop. A thread claims its own pieces from the front, and then
the others' from the back. So nobody waits for a thread that has not begun: the leader waits only
for pieces that are being run.

A thread that waits looks for a few dozen microseconds, and then sleeps on a lock.

Where other programs want the cores too, a helper is often interrupted inside a piece, or takes the
leader's core. So a team keeps a *credit* of the time that its helpers have saved. While that is
negative the leader works alone, which slowly earns the helpers another try.
"""

from __future__ import annotations

from string import Template

from hopline.backends.cpu.assembly import Function
from hopline.backends.cpu.module import flushing_denormals
from hopline.codegen.target import Target

LINE_WORDS = 16  # two cache lines, since a core fetches them in pairs
CREDIT_LINE, FIRST_SEAT = 2, 3
"""A team's lines are its `%Team`, its `%Job`, its credit, and a `%Seat` for each thread."""
STEP, ACQUIRE, RELEASE, SIZE, MOST_CREDIT = range(5)
"""The words of `%Team`: three functions, its threads with the leader, and a number of ticks."""
LOCK = 2
"""The word of `%Seat`."""

_LOOKS = 2000
_REST = 16  # ticks alone for each that was lost. So helpers cost a sixteenth at worst

# A seat's `pieces` holds their end in its upper half, and in its lower half how many are unclaimed.
# A thread may read the job only while it holds a piece that it has not yet counted off `left`.
# Until then the leader cannot return, and so cannot write another job.
_TEXT = """
%Line = type [$line_words x i64]
%Team = type { ptr, ptr, ptr, i64, i64 }
%Tally = type { i64, i64 }  ; ticks, pieces
%Job = type { ptr, ptr, i64, i64, %Tally }  ; function, argument, threads, left, the helpers' work
%Seat = type { i64, i64, ptr }  ; pieces, is_asleep, lock

define internal ptr @seat(ptr %team, i64 %thread) nounwind {
  %line = add i64 %thread, $first_seat
  %seat = getelementptr %Line, ptr %team, i64 %line
  ret ptr %seat
}

; Whether the lower half of the word is zero.
define internal i1 @is_empty(ptr %word) nounwind {
  %value = load atomic i64, ptr %word seq_cst, align 8
  %count = trunc i64 %value to i32
  %is_empty = icmp eq i32 %count, 0
  ret i1 %is_empty
}

; Returns once the word is empty, or once it is not. Whoever changes it must then call @wake.
define internal void @wait(ptr %team, ptr %seat, ptr %word, i1 %until_empty) nounwind {
entry:
  %is_asleep = getelementptr %Seat, ptr %seat, i32 0, i32 1
  br label %look
look:
  %looks = phi i64 [0, %entry], [%more_looks, %pause], [0, %sleep]
  %empty = call i1 @is_empty(ptr %word)
  %is_over = icmp eq i1 %empty, %until_empty
  br i1 %is_over, label %done, label %pause
pause:
  $pause
  %more_looks = add i64 %looks, 1
  %is_patient = icmp ult i64 %more_looks, $looks
  br i1 %is_patient, label %look, label %lie_down
lie_down:
  store atomic i64 1, ptr %is_asleep seq_cst, align 8
  %empty_now = call i1 @is_empty(ptr %word)
  %is_over_now = icmp eq i1 %empty_now, %until_empty
  br i1 %is_over_now, label %get_up, label %sleep
get_up:
  ; If another thread has cleared the flag, it releases the lock too, and we must take that.
  %flag = atomicrmw xchg ptr %is_asleep, i64 0 seq_cst
  %was_woken = icmp eq i64 %flag, 0
  br i1 %was_woken, label %sleep, label %done
sleep:
  %acquire_at = getelementptr %Team, ptr %team, i32 0, i32 1
  %acquire = load ptr, ptr %acquire_at
  %lock_at = getelementptr %Seat, ptr %seat, i32 0, i32 2
  %lock = load ptr, ptr %lock_at
  call i32 %acquire(ptr %lock, i32 1)
  br label %look
done:
  ret void
}

define internal void @wake(ptr %team, ptr %seat) nounwind {
entry:
  %is_asleep = getelementptr %Seat, ptr %seat, i32 0, i32 1
  %is_awake = call i1 @is_empty(ptr %is_asleep)
  br i1 %is_awake, label %done, label %clear
clear:
  %flag = atomicrmw xchg ptr %is_asleep, i64 0 seq_cst
  %got_up = icmp eq i64 %flag, 0
  br i1 %got_up, label %done, label %unlock
unlock:
  %release_at = getelementptr %Team, ptr %team, i32 0, i32 2
  %release = load ptr, ptr %release_at
  %lock_at = getelementptr %Seat, ptr %seat, i32 0, i32 2
  %lock = load ptr, ptr %lock_at
  call void %release(ptr %lock)
  br label %done
done:
  ret void
}

; Returns the piece, or -1 if the seat has none left.
define internal i64 @claim(ptr %seat, i1 %from_front) nounwind {
entry:
  br label %look
look:
  %pieces = load atomic i64, ptr %seat seq_cst, align 8
  %count = and i64 %pieces, u0xFFFFFFFF
  %is_empty = icmp eq i64 %count, 0
  br i1 %is_empty, label %none, label %try
try:
  %less = select i1 %from_front, i64 1, i64 u0x100000001
  %rest = sub i64 %pieces, %less
  %outcome = cmpxchg ptr %seat, i64 %pieces, i64 %rest seq_cst seq_cst
  %is_ours = extractvalue { i64, i1 } %outcome, 1
  br i1 %is_ours, label %claimed, label %look
claimed:
  %end = lshr i64 %pieces, 32
  %back = select i1 %from_front, i64 %count, i64 1
  %piece = sub i64 %end, %back
  ret i64 %piece
none:
  ret i64 -1
}

; Runs the piece that this thread has claimed, and then all that it can find.
; Returns whether that finished the job.
define internal i1 @work(ptr %team, i64 %thread, i64 %first, ptr %tally) nounwind {
entry:
  %began = call i64 @llvm.readcyclecounter()
  %job = getelementptr %Line, ptr %team, i64 1
  %about = load { ptr, ptr, i64 }, ptr %job
  %function = extractvalue { ptr, ptr, i64 } %about, 0
  %argument = extractvalue { ptr, ptr, i64 } %about, 1
  %threads = extractvalue { ptr, ptr, i64 } %about, 2
  br label %run
run:
  %piece = phi i64 [%first, %entry], [%found, %search]
  %from = phi i64 [%thread, %entry], [%owner, %search]
  %before = phi i64 [0, %entry], [%done, %search]
  call void %function(ptr %argument, i64 %piece, i64 %thread)
  %done = add i64 %before, 1
  br label %search
search:
  %owner = phi i64 [%from, %run], [%next_owner, %move_on]
  %seat = call ptr @seat(ptr %team, i64 %owner)
  %is_own = icmp eq i64 %owner, %thread
  %found = call i64 @claim(ptr %seat, i1 %is_own)
  %has_found = icmp sge i64 %found, 0
  br i1 %has_found, label %run, label %move_on
move_on:
  %after = add i64 %owner, 1
  %next_owner = urem i64 %after, %threads
  %has_seen_all = icmp eq i64 %next_owner, %thread
  br i1 %has_seen_all, label %count_off, label %search
count_off:
  %ended = call i64 @llvm.readcyclecounter()
  %taken = sub i64 %ended, %began
  %pieces_at = getelementptr %Tally, ptr %tally, i32 0, i32 1
  atomicrmw add ptr %tally, i64 %taken monotonic
  atomicrmw add ptr %pieces_at, i64 %done monotonic
  %left_at = getelementptr %Job, ptr %job, i32 0, i32 3
  %left = atomicrmw sub ptr %left_at, i64 %done seq_cst
  %is_last = icmp eq i64 %left, %done
  ret i1 %is_last
}

; Deals out all pieces but the first, which the leader keeps. No thread may go without one.
define void @deal(ptr %team, i64 %threads, ptr %function, ptr %argument, i64 %count) nounwind {
entry:
  %job = getelementptr %Line, ptr %team, i64 1
  %with_function = insertvalue %Job zeroinitializer, ptr %function, 0
  %with_argument = insertvalue %Job %with_function, ptr %argument, 1
  %with_threads = insertvalue %Job %with_argument, i64 %threads, 2
  %whole = insertvalue %Job %with_threads, i64 %count, 3
  store %Job %whole, ptr %job
  br label %next
next:
  %thread = phi i64 [0, %entry], [%dealt, %next]
  %start = phi i64 [1, %entry], [%end, %next]
  %dealt = add i64 %thread, 1
  %share = mul i64 %dealt, %count
  %end = udiv i64 %share, %threads
  %upper = shl i64 %end, 32
  %lower = sub i64 %end, %start
  %pieces = or i64 %upper, %lower
  %seat = call ptr @seat(ptr %team, i64 %thread)
  store atomic i64 %pieces, ptr %seat seq_cst, align 8
  call void @wake(ptr %team, ptr %seat)
  %more = icmp ult i64 %dealt, %threads
  br i1 %more, label %next, label %done
done:
  ret void
}

; What all the pieces would take one thread at the pace of this tally, which may have no pieces.
define internal i64 @at_pace(ptr %tally, i64 %count) nounwind {
  %both = load %Tally, ptr %tally
  %ticks = extractvalue %Tally %both, 0
  %pieces = extractvalue %Tally %both, 1
  %has_none = icmp eq i64 %pieces, 0
  %divisor = select i1 %has_none, i64 1, i64 %pieces
  %scaled = mul i64 %ticks, %count
  %all = udiv i64 %scaled, %divisor
  %result = select i1 %has_none, i64 -1, i64 %all
  ret i64 %result
}

; Shares out a job, and returns the ticks that this saved. The quicker pace counts, since the
; slower may include a time in which its thread was not run.
define internal i64 @lead(ptr %team, i64 %threads, ptr %function, ptr %argument, i64 %count)
nounwind {
  %own = alloca %Tally
  store %Tally zeroinitializer, ptr %own
  %began = call i64 @llvm.readcyclecounter()
  call void @deal(ptr %team, i64 %threads, ptr %function, ptr %argument, i64 %count)
  call i1 @work(ptr %team, i64 0, i64 0, ptr %own)
  %job = getelementptr %Line, ptr %team, i64 1
  %left = getelementptr %Job, ptr %job, i32 0, i32 3
  %seat = call ptr @seat(ptr %team, i64 0)
  call void @wait(ptr %team, ptr %seat, ptr %left, i1 true)
  %ended = call i64 @llvm.readcyclecounter()
  %helpers = getelementptr %Job, ptr %job, i32 0, i32 4
  %at_own_pace = call i64 @at_pace(ptr %own, i64 %count)
  %at_their_pace = call i64 @at_pace(ptr %helpers, i64 %count)
  %alone = call i64 @llvm.umin.i64(i64 %at_own_pace, i64 %at_their_pace)
  %taken = sub i64 %ended, %began
  %saved = sub i64 %alone, %taken
  ret i64 %saved
}

; Runs a job without help, and returns the credit that this earns.
define internal i64 @work_alone(ptr %function, ptr %argument, i64 %count) nounwind {
entry:
  %began = call i64 @llvm.readcyclecounter()
  br label %run
run:
  %piece = phi i64 [0, %entry], [%next, %run]
  call void %function(ptr %argument, i64 %piece, i64 0)
  %next = add i64 %piece, 1
  %more = icmp ult i64 %next, %count
  br i1 %more, label %run, label %done
done:
  %ended = call i64 @llvm.readcyclecounter()
  %taken = sub i64 %ended, %began
  %earned = sdiv i64 %taken, $rest
  ret i64 %earned
}

; The leader's part. It returns when `function(argument, piece, thread)` has run for every piece.
define void @step(ptr %team, i64 %wanted, ptr %function, ptr %argument, i64 %count) nounwind {
entry:
  %about = load %Team, ptr %team
  %size = extractvalue %Team %about, 3
  %most_credit = extractvalue %Team %about, 4
  %credit_at = getelementptr %Line, ptr %team, i64 $credit_line
  %credit = load i64, ptr %credit_at
  %is_in_debt = icmp slt i64 %credit, 0
  br i1 %is_in_debt, label %alone, label %together
alone:
  %earned = call i64 @work_alone(ptr %function, ptr %argument, i64 %count)
  br label %settle
together:
  %at_hand = call i64 @llvm.umin.i64(i64 %wanted, i64 %size)
  %threads = call i64 @llvm.umin.i64(i64 %at_hand, i64 %count)
  %saved = call i64 @lead(ptr %team, i64 %threads, ptr %function, ptr %argument, i64 %count)
  br label %settle
settle:
  ; One pause of the whole machine, however long, must not use up all the credit.
  %change = phi i64 [%earned, %alone], [%saved, %together]
  %worst = sdiv i64 %most_credit, -3
  %counted = call i64 @llvm.smax.i64(i64 %change, i64 %worst)
  %sum = add i64 %credit, %counted
  ; A try begins with a loss, since the helpers are asleep. So a debt includes a stake for the next.
  %stake = sdiv i64 %most_credit, 16
  %debt_before = ashr i64 %credit, 63
  %debt_after = ashr i64 %sum, 63
  %crossing = sub i64 %debt_after, %debt_before
  %staked = mul i64 %crossing, %stake
  %total = add i64 %sum, %staked
  %kept = call i64 @llvm.smin.i64(i64 %total, i64 %most_credit)
  store i64 %kept, ptr %credit_at
  ret void
}

define i64 @ticks() nounwind {
  %now = call i64 @llvm.readcyclecounter()
  ret i64 %now
}

; A helper's whole life. It ends when it is dealt a job without a function.
define internal void @serve(ptr %team, i64 %thread) nounwind {
entry:
  %job = getelementptr %Line, ptr %team, i64 1
  %seat = call ptr @seat(ptr %team, i64 %thread)
  %leader = call ptr @seat(ptr %team, i64 0)
  %tally = getelementptr %Job, ptr %job, i32 0, i32 4
  br label %idle
idle:
  call void @wait(ptr %team, ptr %seat, ptr %seat, i1 false)
  %piece = call i64 @claim(ptr %seat, i1 true)
  %came_late = icmp slt i64 %piece, 0
  br i1 %came_late, label %idle, label %claimed
claimed:
  %function = load ptr, ptr %job
  %is_dismissed = icmp eq ptr %function, null
  br i1 %is_dismissed, label %done, label %work
work:
  %is_last = call i1 @work(ptr %team, i64 %thread, i64 %piece, ptr %tally)
  br i1 %is_last, label %report, label %idle
report:
  call void @wake(ptr %team, ptr %leader)
  br label %idle
done:
  ret void
}
"""


def team_text(target: Target) -> str:
    """Its functions are `step` for the leader, `help` for each other thread, `deal` and `ticks`."""
    declarations = {f"declare i64 @llvm.{name}.i64(i64, i64)" for name in ("umin", "smin", "smax")}
    declarations.add("declare i64 @llvm.readcyclecounter()")
    pause = ""
    if target.is_x86:
        declarations.add("declare void @llvm.x86.sse2.pause()")
        pause = "call void @llvm.x86.sse2.pause()"
    elif target.triple.startswith(("aarch64", "arm64")):  # its `yield` takes no time at all
        declarations.add("declare void @llvm.aarch64.isb(i32)")
        pause = "call void @llvm.aarch64.isb(i32 15)"
    f = Function(declarations)
    with flushing_denormals(f, target, declarations):
        f.lines.append("call void @serve(ptr %team, i64 %thread)")
    helper = ["define void @help(ptr %team, i64 %thread) nounwind {", *f.lines, "ret void", "}"]
    text = Template(_TEXT).substitute(
        line_words=LINE_WORDS,
        credit_line=CREDIT_LINE,
        first_seat=FIRST_SEAT,
        pause=pause,
        looks=_LOOKS,
        rest=_REST,
    )
    return "\n".join([*sorted(declarations), text, *helper])
