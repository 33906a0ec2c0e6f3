--include served
--include clock
-- KEYS: state, coverage, the publication's count of steps, then a key for each user.
-- ARGV: warehouse, version, expiry in milliseconds, step (0 outside a publication), then a record for each user.
-- Returns a byte for each user: an Outcome.
local WRITTEN, STALE, NEEDS_VECTOR, INSIDE_LAG, EVENT_AFTER_CUTOFF, WRONG_WIDTH, NEWER_FORMAT = 0, 1, 2, 3, 4, 6, 7
local VECTOR, ERASED = 0, 2
local FIELDS, RENEWAL, HEADER = 40, 44, 48
local expiry, step = ARGV[3], tonumber(ARGV[4])
local latest = now - tonumber(version.lag)

if step > 0 then
  -- A restart or a failover that lost earlier writes lost their count with them.
  local steps = tonumber(redis.call('GET', KEYS[3]))
  if not steps or steps < step - 1 then return {'lost'} end
  redis.call('SET', KEYS[3], ARGV[4], 'KEEPTTL')
end
redis.call('PEXPIRE', KEYS[2], expiry, 'LT')

local function checks(data, record, at)
  return tonumber(redis.sha1hex(data):sub(1, 8), 16) == struct.unpack('>I4', record, at + 1)
end

local function intact(key)
  local record = redis.call('GET', key)
  return checks(record:sub(1, FIELDS), record, FIELDS) and checks(record:sub(HEADER + 1), record, RENEWAL)
end

local function write(key, new)
  local kind, width, cutoff, timelines, last_event_at = struct.unpack('<BI4i8i8i8', new, 4)
  local renewal = #new == RENEWAL
  if kind ~= ERASED and cutoff > latest then return INSIDE_LAG end
  if kind == VECTOR and last_event_at >= cutoff then return EVENT_AFTER_CUTOFF end
  if kind == VECTOR and width ~= version.width then return WRONG_WIDTH end

  -- A damaged record is always replaced. Checksums are computed only where they decide the outcome.
  local old = redis.pcall('GETRANGE', key, 0, HEADER - 1)
  if type(old) == 'string' and #old == HEADER then
    local format, old_kind, _, old_cutoff, old_timelines = struct.unpack('<BBI4i8i8', old, 3)
    if format > 1 and checks(old:sub(1, FIELDS), old, FIELDS) then return NEWER_FORMAT end
    local is_older = old_cutoff > cutoff or (old_cutoff == cutoff and old_timelines > timelines)
    local is_erased_history = old_kind == ERASED and kind == VECTOR and last_event_at <= old_cutoff
    if (is_older or is_erased_history) and intact(key) then
      if step > 0 then redis.call('PEXPIRE', key, expiry) end
      return STALE
    end
    if renewal and old_kind == VECTOR and old:sub(33, FIELDS) == new:sub(33, FIELDS) and intact(key) then
      redis.call('SETRANGE', key, 0, new)
      redis.call('PEXPIRE', key, expiry)
      return WRITTEN
    end
  end
  if renewal then return NEEDS_VECTOR end
  redis.call('SET', key, new, 'PX', expiry)
  return WRITTEN
end

local outcomes = {}
for user = 1, #KEYS - 3 do outcomes[user] = write(KEYS[user + 3], ARGV[user + 4]) end
return string.char(unpack(outcomes))
